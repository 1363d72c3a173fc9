# Decides which GPUs CK_NVCC compiles for.

function(ck_local_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE listing RESULT_VARIABLE failed ERROR_QUIET)
  set(capabilities "")
  if(NOT failed)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${listing}")
  endif()
  set(${result} "${capabilities}" PARENT_SCOPE)
endfunction()

# Takes CMake's spelling (86, 86-real, 90a-virtual), torch's (8.6, 8.6+PTX) and nvcc's (sm_86, compute_86).
function(ck_spell_architecture typed result)
  string(REGEX REPLACE "\\.|\\+ptx$" "" spelled "${typed}")
  string(REGEX REPLACE "^sm_?(.*)" "\\1-real" spelled "${spelled}")
  string(REGEX REPLACE "^compute_(.*)" "\\1-virtual" spelled "${spelled}")
  if(NOT spelled MATCHES "^[0-9]+[af]?(-real|-virtual)?$")
    message(FATAL_ERROR "COMFY_CUDA_ARCHS: '${typed}' is not an architecture. Write a list such as \"86;89-real\", "
                        "or native, or all.")
  endif()
  set(${result} "${spelled}" PARENT_SCOPE)
endfunction()

function(ck_cuda_architectures result)
  execute_process(COMMAND "${CK_NVCC}" --list-gpu-arch OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" buildable "${listing}")
  list(FILTER buildable EXCLUDE REGEX "^[56].$")  # the kernels need Volta

  ck_split("${COMFY_CUDA_ARCHS}" wanted)
  if(wanted MATCHES "^(native)?$" OR NOT wanted)
    ck_local_gpus(wanted)
    if(NOT wanted AND COMFY_CUDA_ARCHS STREQUAL "native")
      message(FATAL_ERROR "COMFY_CUDA_ARCHS is native, but nvidia-smi lists no GPU.")
    endif()
  endif()
  if(NOT wanted OR wanted STREQUAL "all")
    ck_manifest_architectures(${CK_VARIANT} wanted)
  endif()

  set(chosen "")
  foreach(typed IN LISTS wanted)
    ck_spell_architecture("${typed}" architecture)
    string(REGEX MATCH "^[0-9]+" number "${architecture}")
    if(number IN_LIST buildable)
      list(APPEND chosen "${architecture}")
    elseif(COMFY_CUDA_ARCHS MATCHES "^(native|all)?$")
      message(WARNING "comfy-kitchen: leaving out sm_${number}, which CUDA ${CK_TOOLKIT_VERSION} cannot build.")
    else()
      message(FATAL_ERROR "COMFY_CUDA_ARCHS: CUDA ${CK_TOOLKIT_VERSION} cannot build '${typed}'. It builds: ${buildable}.")
    endif()
  endforeach()
  if(NOT chosen)
    message(FATAL_ERROR "CUDA ${CK_TOOLKIT_VERSION} can build for none of this machine's GPUs (${wanted}). Use another "
                        "toolkit, or set COMFY_KITCHEN_BUILD=none for the pure Python package.")
  endif()
  list(REMOVE_DUPLICATES chosen)
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()
