// What the AVX2 kernels share.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

// Set on each function, not on the file, so that no AVX2 copy of a shared inline function exists
// for the linker to hand to the baseline code.
#define AVX2 __attribute__((target("avx2,f16c")))
#define AVX2_INLINE AVX2 __attribute__((always_inline)) inline

namespace pyshard::image {

AVX2_INLINE __m256i load256(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

AVX2_INLINE void store256(void* to, __m256i value) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), value);
}

AVX2_INLINE void store_two_rows(__m128i rows, uint8_t* out, ptrdiff_t stride) {
  _mm_storel_epi64(reinterpret_cast<__m128i*>(out), rows);
  _mm_storeh_pi(reinterpret_cast<__m64*>(out + stride), _mm_castsi128_ps(rows));
}

}  // namespace pyshard::image
