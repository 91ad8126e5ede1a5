// Lets an x86 CPU that lacks the AVX-512 kernels' instructions test them all the same. It is
// included ahead of their source. SIMDe stands in for most, and the rest are here.
#pragma once

#include <immintrin.h>

#include <cstdlib>
#include <cstring>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // Or it takes minutes to compile under the sanitizers.
#include <simde/x86/avx512.h>

#define AVX512_FEATURES "avx2"
#define __builtin_cpu_supports(feature) true

namespace emulated {

// They are slow, so only the tests that go through all kernels use them.
inline const int kPreferReal = setenv("PYSHARD_SIMD", "avx2", 0);

template <typename T>
using Lanes [[gnu::vector_size(64)]] = T;

template <typename To, typename From, typename Vector>
Lanes<To> convert(const Vector& vector) {
  From from[64 / sizeof(To)];
  std::memcpy(from, &vector, sizeof from);
  Lanes<To> to{};
  for (size_t i = 0; i < 64 / sizeof(To); ++i) to[i] = static_cast<To>(from[i]);
  return to;
}

inline void copy_words(void* to, unsigned mask, const void* from) {
  for (size_t i = 0; i < 8; ++i) {
    if (mask >> i & 1) {
      std::memcpy(static_cast<char*>(to) + 8 * i, static_cast<const char*>(from) + 8 * i, 8);
    }
  }
}

inline __m512i load_words(unsigned mask, const void* from) {
  __m512i words{};
  copy_words(&words, mask, from);
  return words;
}

inline void store_words(void* to, unsigned mask, const __m512i& words) {
  copy_words(to, mask, &words);
}

}  // namespace emulated

#undef _mm512_cmpgt_epu16_mask
#undef _mm512_madd_epi16  // SIMDe 0.7 gives it four arguments.
#define _mm512_cmpgt_epu16_mask(a, b) (~simde_mm512_cmple_epu16_mask(a, b))
#define _mm512_cvtepi32_ps(a) __m512(emulated::convert<float, int32_t>(a))
#define _mm512_cvtepu8_epi16(a) __m512i(emulated::convert<int16_t, uint8_t>(a))
#define _mm512_cvtepu8_epi32(a) __m512i(emulated::convert<int32_t, uint8_t>(a))
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_mask_storeu_epi64 emulated::store_words
#define _mm512_maskz_loadu_epi64 emulated::load_words
#define _mm512_srai_epi32(a, bits) __m512i(emulated::Lanes<int32_t>(a) >> (bits))
#define _mm512_stream_ps simde_mm512_store_ps
