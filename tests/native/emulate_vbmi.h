// Lets a CPU with only the first AVX-512, as Skylake, test the kernels that need VBMI and VNNI.
// It is included ahead of their source, and stands in for the four instructions that they use.
#pragma once

#define AVX512_FEATURES "avx512f,avx512bw,avx512dq,avx512vl"
#include <cstring>

#include "image/kernels/avx512.h"

namespace emulated {

template <typename T>
struct Lanes {
  AVX512 explicit Lanes(const __m512i& vector) { std::memcpy(at, &vector, sizeof at); }
  T at[64 / sizeof(T)];
};

template <typename A, typename B>
AVX512 inline __m512i dot(const __m512i& start, const __m512i& left, const __m512i& right) {
  Lanes<uint32_t> sums(start);
  const Lanes<A> a(left);
  const Lanes<B> b(right);
  for (size_t i = 0; i < 64 / sizeof(A); ++i) sums.at[i * sizeof(A) / 4] += a.at[i] * b.at[i];
  return _mm512_loadu_si512(sums.at);
}

AVX512 inline __m512i pick(const __m512i& low, const __m512i& order, const __m512i& high) {
  const Lanes<uint8_t> halves[] = {Lanes<uint8_t>(low), Lanes<uint8_t>(high)};
  Lanes<uint8_t> bytes(order);
  for (uint8_t& byte : bytes.at) byte = halves[byte / 64 % 2].at[byte % 64];
  return _mm512_loadu_si512(bytes.at);
}

}  // namespace emulated

#define _mm512_dpbusd_epi32 emulated::dot<uint8_t, int8_t>
#define _mm512_dpwssd_epi32 emulated::dot<int16_t, int16_t>
#define _mm512_permutex2var_epi8 emulated::pick
#define _mm512_permutexvar_epi8(order, bytes) emulated::pick(bytes, order, bytes)
#define __builtin_cpu_supports(feature) true
