# The cu12 and cu13 variants, built with CK_NVCC.

execute_process(COMMAND "${CK_NVCC}" --version OUTPUT_VARIABLE banner COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "release (([0-9]+)\\.[0-9]+)" matched "${banner}")
set(CK_TOOLKIT_VERSION "${CMAKE_MATCH_1}")
set(cuda_major "${CMAKE_MATCH_2}")
set(CK_VARIANT "cu${cuda_major}")
string(JSON entry ERROR_VARIABLE unlisted GET "${CK_MANIFEST}" "${CK_VARIANT}")
if(unlisted)
  message(FATAL_ERROR "${CK_NVCC} is CUDA ${CK_TOOLKIT_VERSION}, but CUDA 12 or 13 is needed. Set CUDA_HOME to such a "
                      "toolkit, or COMFY_KITCHEN_BUILD=none for the pure Python package.")
endif()

include(CudaArchitectures)
ck_cuda_architectures(CK_ARCHITECTURES)
set(CMAKE_CUDA_ARCHITECTURES "${CK_ARCHITECTURES}")

# The nvcc from PyPI does not look in its own lib folder.
cmake_path(GET CK_NVCC PARENT_PATH nvcc_folder)
cmake_path(GET nvcc_folder PARENT_PATH nvcc_prefix)
if(EXISTS "${nvcc_prefix}/lib/libcudadevrt.a")
  set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} \"-L${nvcc_prefix}/lib\"")
endif()
set(CMAKE_CUDA_COMPILER "${CK_NVCC}" CACHE FILEPATH "nvcc")
enable_language(CUDA)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

# Linux shares torch's runtime. Windows links it statically, so that there is no DLL to find.
if(WIN32)
  set(runtime_name cudart_static)
else()
  set(runtime_name "libcudart.so.${cuda_major}")
endif()
find_library(runtime NAMES ${runtime_name} NO_DEFAULT_PATH NO_CACHE REQUIRED
             PATHS "${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}" "${CMAKE_CUDA_COMPILER_LIBRARY_ROOT}"
                   ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES}
             PATH_SUFFIXES lib lib64 lib/x64)
message(STATUS "comfy-kitchen: ${CK_VARIANT} for ${CK_ARCHITECTURES}, with ${CK_NVCC} and ${runtime}")

add_library(ck_runtime INTERFACE)
target_link_libraries(ck_runtime INTERFACE "${runtime}")
target_include_directories(ck_runtime SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set(cuda_options -Xfatbin=-compress-all -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
if(CK_WARNINGS_AS_ERRORS)
  list(APPEND cuda_options -Werror=all-warnings)
endif()
target_compile_options(ck_runtime INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
