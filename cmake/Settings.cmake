# Build settings and the manifest of variants.

# A setting comes from -D, else from the environment variable of the same name, else from its default.
function(ck_setting name default description)
  set(${name} "" CACHE STRING "${description}")
  set(value "${${name}}")
  if(value STREQUAL "")
    set(value "$ENV{${name}}")
  endif()
  string(REGEX REPLACE "[\"']" "" value "${value}")
  string(STRIP "${value}" value)
  string(TOLOWER "${value}" value)
  if(value STREQUAL "")
    set(value "${default}")
  endif()
  set(${name} "${value}" PARENT_SCOPE)
endfunction()

# Splits a list that was typed with semicolons, commas or spaces.
function(ck_split text result)
  string(REGEX MATCHALL "[^;, \t\r\n]+" items "${text}")
  list(REMOVE_DUPLICATES items)
  set(${result} "${items}" PARENT_SCOPE)
endfunction()

set(manifest_file "${PROJECT_SOURCE_DIR}/comfy_kitchen/variants.json")
set(version_file "${PROJECT_SOURCE_DIR}/comfy_kitchen/_version.py")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${manifest_file}" "${version_file}")
file(READ "${manifest_file}" CK_MANIFEST)
file(STRINGS "${version_file}" version_line REGEX "^__version__")
string(REGEX REPLACE ".*\"(.*)\".*" "\\1" CK_VERSION "${version_line}")

function(ck_manifest_architectures variant result)
  string(JSON array GET "${CK_MANIFEST}" ${variant} architectures)
  string(REGEX MATCHALL "[a-z0-9-]+" architectures "${array}")
  set(${result} "${architectures}" PARENT_SCOPE)
endfunction()
