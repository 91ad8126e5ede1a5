cmake_minimum_required(VERSION 3.20)
project(pyshard LANGUAGES CXX)

set(oldest_GNU 11)
set(oldest_Clang 14)
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest_${CMAKE_CXX_COMPILER_ID}}")
  message(FATAL_ERROR "pyshard needs GCC ${oldest_GNU} or Clang ${oldest_Clang}, or a later one, but "
    "${CMAKE_CXX_COMPILER} has version ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer compiler. "
    "Without root, try `module load gcc` or `conda install -c conda-forge cxx-compiler`.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Libraries outside the system's folders, as in a conda prefix, are found again at run time.
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

option(PYSHARD_WERROR "Make warnings errors" OFF)
option(PYSHARD_TESTS "Build the C++ tests and fuzzers in place of the Python module" OFF)

# Contracting a * b + c would make pixels depend on the CPU. Trapping would keep loops scalar.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-trapping-math $<$<BOOL:${PYSHARD_WERROR}>:-Werror>)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/csrc/(bindings/.*|image/codecs/(jpeg|png|webp)\\.cpp)$")
add_library(pyshard_core STATIC ${core_sources})
target_include_directories(pyshard_core PUBLIC csrc)
find_package(Threads REQUIRED)
target_link_libraries(pyshard_core PUBLIC Threads::Threads)

# Other wheels, as torchvision 0.17, load a different library under the name libjpeg.so.62, and the
# loader would give that to whoever asks for the name later. So the module asks for a whole path:
# it links to an empty library that has that path as its soname.
function(link_by_path name library)
  file(REAL_PATH ${library} real)
  string(REGEX MATCH "^.*\\.so\\.[0-9]+" path ${real})
  if(PYSHARD_TESTS OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT EXISTS "${path}")
    target_link_libraries(pyshard_core PUBLIC ${library})
    return()
  endif()
  file(CONFIGURE OUTPUT empty.cpp CONTENT "")
  add_library(${name}_by_path SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
  set_target_properties(${name}_by_path PROPERTIES NO_SONAME ON)
  target_link_options(${name}_by_path PRIVATE "LINKER:-soname,${path}")
  add_dependencies(pyshard_core ${name}_by_path)
  target_link_options(pyshard_core PUBLIC
    "LINKER:--push-state,--no-as-needed,$<TARGET_FILE:${name}_by_path>,--pop-state")
endfunction()

# Adds the further arguments as sources, if their library is there and has `symbols`. Otherwise it
# warns of the `loss`.
include(CheckCXXSymbolExists)
function(use_library name header library symbols loss)
  string(TOUPPER ${name} upper)
  option(PYSHARD_${upper} "Use lib${library} if it is found" ON)
  if(NOT PYSHARD_${upper})
    return()
  endif()
  find_path(${upper}_INCLUDE_DIR ${header} HINTS ENV CONDA_PREFIX PATH_SUFFIXES include)
  find_library(${upper}_LIBRARY ${library} HINTS ENV CONDA_PREFIX PATH_SUFFIXES lib)
  set(CMAKE_REQUIRED_INCLUDES ${${upper}_INCLUDE_DIR})
  set(CMAKE_REQUIRED_LIBRARIES ${${upper}_LIBRARY})
  foreach(symbol IN LISTS symbols)
    string(MAKE_C_IDENTIFIER HAS_${symbol} found)
    if(${upper}_INCLUDE_DIR AND ${upper}_LIBRARY)
      check_cxx_symbol_exists(${symbol} "stdio.h;${header}" ${found})
    endif()
    if(NOT ${found})
      message(WARNING "No lib${library} with ${symbol}: ${loss}.")
      return()
    endif()
  endforeach()
  list(TRANSFORM ARGN PREPEND csrc/image/codecs/)
  target_sources(pyshard_core PRIVATE ${ARGN})
  target_compile_definitions(pyshard_core PUBLIC PYSHARD_${upper})
  target_include_directories(pyshard_core SYSTEM PUBLIC ${${upper}_INCLUDE_DIR})
  link_by_path(${name} ${${upper}_LIBRARY})
endfunction()

# The second symbol came with libjpeg-turbo 2.0. Earlier versions, as on RHEL 8, are untested.
use_library(jpeg jpeglib.h jpeg "jpeg_crop_scanline;jpeg_read_icc_profile"
  "Pillow will decode unusual kinds of JPEG" jpeg.cpp)
use_library(png png.h png png_set_keep_unknown_chunks "Pillow will decode PNG images" png.cpp)
use_library(webp webp/decode.h webp WebPDecode "Pillow will decode WebP images" webp.cpp)
use_library(simdjson simdjson.h simdjson simdjson::get_active_implementation "Python will find values in JSON")

if(PYSHARD_TESTS)
  add_subdirectory(tests/native)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
pybind11_add_module(_core NO_EXTRAS ${binding_sources})
target_link_libraries(_core PRIVATE pyshard_core)
target_compile_definitions(_core PRIVATE
  PYSHARD_VERSION="${SKBUILD_PROJECT_VERSION}"
  PYSHARD_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
# Nothing but the entry point is exported, so that no other module can bind to anything in it.
if(APPLE)
  target_link_options(_core PRIVATE "LINKER:-exported_symbol,_PyInit__core")
else()
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__core; local: *; };")
  target_link_options(_core PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map")
endif()
install(TARGETS _core DESTINATION pyshard)
