#pragma once

#include "image/kernels/kernels.h"

namespace pyshard::image {

#ifdef __x86_64__
template <typename Loop>
__attribute__((target("avx2,bmi,bmi2,fma"), flatten)) void with_avx2(const Loop& loop) {
  loop();
}
#endif

// Runs a plain loop that the compiler has vectorised for the kernels in use. Where the baseline
// has all that the CPU offers, as with NEON, there is only one version.
template <typename Loop>
void vectorized(const Loop& loop) {
#ifdef __x86_64__
  if (&kernels() != &scalar_kernels()) return with_avx2(loop);
#endif
  loop();
}

}  // namespace pyshard::image
