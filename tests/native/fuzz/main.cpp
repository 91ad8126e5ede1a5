#include <cstddef>
#include <cstdint>

#include "fuzz/harnesses.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  pyshard::fuzz::PYSHARD_HARNESS({reinterpret_cast<const char*>(data), size});
  return 0;
}
