cmake_minimum_required(VERSION 3.22)
project(Convoy VERSION 0.1.0 LANGUAGES CXX)

option(CONVOY_COLLECTIVES "Build the shared-memory collectives" ON)
option(CONVOY_TORCH "Build the training library and the Python package" ON)
option(CONVOY_DEVELOP "Build tests, examples and benchmarks, and make warnings errors" OFF)
option(CONVOY_FUZZ "Build the fuzz targets; needs Clang" OFF)
option(CONVOY_PORTABLE "Link the launcher so that it needs only the C library" OFF)
set(CONVOY_SANITIZE "" CACHE STRING "Value for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_program(CONVOY_CCACHE ccache)
if(CONVOY_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Paths count from the checkout, so that all checkouts share the cached objects.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1
                                  ${CONVOY_CCACHE})
endif()

# Options travel in structs, and designated initialisers leave most of their fields out.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(CONVOY_DEVELOP)
  add_compile_options(-Werror)
endif()
if(CONVOY_SANITIZE)
  add_compile_options(-fsanitize=${CONVOY_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${CONVOY_SANITIZE})
endif()

find_package(Threads REQUIRED)
include(cmake/Components.cmake)

add_subdirectory(src/base)
if(CONVOY_COLLECTIVES)
  add_subdirectory(src/collective)
endif()
