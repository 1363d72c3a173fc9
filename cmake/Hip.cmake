# The rocm variant, built with the compiler that HIPCXX or ROCM_PATH names.

set(CK_VARIANT rocm)
ck_split("${COMFY_HIP_ARCHS}" CK_ARCHITECTURES)
if(NOT CK_ARCHITECTURES OR CK_ARCHITECTURES STREQUAL "all")
  ck_manifest_architectures(rocm CK_ARCHITECTURES)
endif()
set(CMAKE_HIP_ARCHITECTURES "${CK_ARCHITECTURES}")
enable_language(HIP)
set_source_files_properties(${CK_GPU_SOURCES} PROPERTIES LANGUAGE HIP)

find_path(hip_headers hip/hip_version.h NO_DEFAULT_PATH NO_CACHE REQUIRED
          PATHS "${CMAKE_HIP_COMPILER_ROCM_ROOT}/include" "$ENV{ROCM_PATH}/include")
file(STRINGS "${hip_headers}/hip/hip_version.h" version_lines REGEX "define HIP_VERSION_(MAJOR|MINOR) ")
string(REGEX MATCHALL "[0-9]+" version_parts "${version_lines}")
list(JOIN version_parts "." CK_TOOLKIT_VERSION)
message(STATUS "comfy-kitchen: rocm for ${CK_ARCHITECTURES}, with ${CMAKE_HIP_COMPILER}")

add_library(ck_runtime INTERFACE)
target_compile_definitions(ck_runtime INTERFACE CK_HIP __HIP_PLATFORM_AMD__)
target_include_directories(ck_runtime SYSTEM INTERFACE "${hip_headers}")
