// What the AVX-512 kernels share. They need VBMI and VNNI, as on Ice Lake and Zen 4.
#pragma once

// GCC 12 warns of the values that its own intrinsics leave undefined.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>

#include <array>
#include <cstdint>

// See avx2.h.
#ifndef AVX512_FEATURES
#define AVX512_FEATURES "avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni"
#endif
#define AVX512 __attribute__((target(AVX512_FEATURES)))
#define AVX512_INLINE AVX512 __attribute__((always_inline)) inline

namespace pyshard::image {

using Indices = std::array<uint8_t, 64>;

template <typename IndexOf>
constexpr Indices indices(IndexOf index_of) {
  Indices all{};
  for (int i = 0; i < 64; ++i) all[i] = static_cast<uint8_t>(index_of(i));
  return all;
}

AVX512_INLINE __m512i load512(const void* from) { return _mm512_loadu_si512(from); }

}  // namespace pyshard::image
