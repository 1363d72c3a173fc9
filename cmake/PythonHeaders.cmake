# Finds the interpreter and its own headers, before any compiler runs. Sets Python_EXECUTABLE and Python_INCLUDE_DIR.

# FindPython would otherwise answer with whichever Python this folder saw first.
ck_forget("^_Python_")
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

if(NOT Python_INCLUDE_DIR)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import sysconfig; print(sysconfig.get_path('include'), end='')"
                  OUTPUT_VARIABLE Python_INCLUDE_DIR COMMAND_ERROR_IS_FATAL ANY)
  cmake_path(SET Python_INCLUDE_DIR NORMALIZE "${Python_INCLUDE_DIR}")
endif()

set(python_release "${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
if(NOT EXISTS "${Python_INCLUDE_DIR}/Python.h")
  message(FATAL_ERROR "There is no Python.h in ${Python_INCLUDE_DIR}. Install the headers of ${Python_EXECUTABLE} (on "
                      "Debian and Ubuntu: python${python_release}-dev). An embedded Python, such as that of ComfyUI's "
                      "portable build, has none: install a plugin wheel there.")
endif()
file(STRINGS "${Python_INCLUDE_DIR}/patchlevel.h" version_line REGEX "define PY_VERSION[ \t]")
string(REGEX MATCH "[0-9]+\\.[0-9]+" headers_release "${version_line}")
if(NOT headers_release STREQUAL python_release)
  message(FATAL_ERROR "${Python_EXECUTABLE} is Python ${python_release}, but the headers in ${Python_INCLUDE_DIR} are "
                      "those of ${headers_release}. Correct or remove Python_INCLUDE_DIR.")
endif()
