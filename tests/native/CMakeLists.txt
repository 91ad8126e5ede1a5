# Sanitizers are chosen with CMAKE_CXX_FLAGS, so that they cover the core too: see .ci/native.
option(PYSHARD_FUZZERS "Build the libFuzzer programs; needs clang" OFF)
target_compile_definitions(pyshard_core PUBLIC PYSHARD_EXACT_BUFFERS _GLIBCXX_ASSERTIONS)
# Parsing these is most of the time that a file of the core takes.
target_precompile_headers(pyshard_core PRIVATE <algorithm> <array> <atomic> <cmath> <functional>
  <memory> <mutex> <optional> <span> <stdexcept> <string> <vector>)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64 AND NOT CMAKE_CROSSCOMPILING)
  include(CheckCXXSourceRuns)
  check_cxx_source_runs([[
    int main() { return !__builtin_cpu_supports("avx512vbmi") || !__builtin_cpu_supports("avx512vnni"); }
  ]] HAS_AVX512)
  if(NOT HAS_AVX512)
    file(GLOB avx512_sources ${PROJECT_SOURCE_DIR}/csrc/image/kernels/*avx512.cpp)
    set_source_files_properties(${avx512_sources} TARGET_DIRECTORY pyshard_core PROPERTIES
      SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-mavx2;-mfma;-Wno-psabi;-Wno-unused-function;-include;${CMAKE_CURRENT_SOURCE_DIR}/emulate_avx512.h")
  endif()
  target_compile_definitions(pyshard_core INTERFACE PYSHARD_TESTS_AVX512)
endif()

set(harnesses tar index image jpeg inflate seek exif header)
list(TRANSFORM harnesses REPLACE ".+" "fuzz/\\0.cpp" OUTPUT_VARIABLE harness_sources)
add_library(harnesses STATIC ${harness_sources})
target_include_directories(harnesses PUBLIC .)
target_link_libraries(harnesses PUBLIC pyshard_core z)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
set(seeds ${CMAKE_CURRENT_BINARY_DIR}/seeds)
add_custom_command(OUTPUT ${seeds}.stamp DEPENDS fuzz/make_seeds.py
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/fuzz/make_seeds.py ${seeds}
  COMMAND ${CMAKE_COMMAND} -E touch ${seeds}.stamp)
add_custom_target(seeds DEPENDS ${seeds}.stamp)

if(PYSHARD_FUZZERS)
  foreach(name ${harnesses})
    add_executable(fuzz_${name} fuzz/main.cpp)
    target_compile_definitions(fuzz_${name} PRIVATE PYSHARD_HARNESS=check_${name})
    target_link_libraries(fuzz_${name} PRIVATE harnesses -fsanitize=fuzzer)
    add_dependencies(fuzz_${name} seeds)
  endforeach()
endif()

# Three programs, so that each build compiles only the tests that it runs.
find_path(DOCTEST_INCLUDE_DIR doctest/doctest.h REQUIRED)
add_library(test_main STATIC main.cpp)
target_include_directories(test_main SYSTEM PUBLIC ${DOCTEST_INCLUDE_DIR})
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(test_main PUBLIC pyshard_core)

add_library(test_support STATIC support.cpp)
target_include_directories(test_support PUBLIC .)
target_compile_definitions(test_support PRIVATE PYSHARD_SEEDS="${seeds}")
target_link_libraries(test_support PUBLIC test_main)
add_dependencies(test_support seeds)

# It needs no codec and no file, so it also runs for another CPU family.
add_executable(arithmetic_tests image/kernels_test.cpp image/jpeg_kernels_test.cpp
  image/pipeline_test.cpp order_test.cpp)
target_link_libraries(arithmetic_tests PRIVATE test_main)

file(GLOB engine_test_sources CONFIGURE_DEPENDS engine/*_test.cpp)
add_executable(engine_tests ${engine_test_sources} io_test.cpp sample_cache_test.cpp)
target_link_libraries(engine_tests PRIVATE test_support)

add_executable(parser_tests fuzz_test.cpp image/codecs_test.cpp image/inflate_test.cpp
  image/jpeg_test.cpp image/short_cuts_test.cpp index_test.cpp tar_test.cpp)
target_link_libraries(parser_tests PRIVATE test_support harnesses)
