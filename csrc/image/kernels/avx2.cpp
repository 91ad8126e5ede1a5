#include "image/kernels/kernels.h"

#ifdef __x86_64__

#include "base/bytes.h"
#include "image/kernels/avx2.h"

namespace pyshard::image {
namespace {

// The sums for 32 bytes, apart for the high and the low half of the weights.
struct Sums {
  __m256i high[4];
  __m256i low[4];
};

// Adds two rows. Their bytes are paired and widened, so that one multiply-add takes both taps.
template <bool kFirst>
AVX2_INLINE void add_pair(Sums& sums, __m256i a, __m256i b, const int16_t* high,
                          const int16_t* low) {
  const __m256i zero = _mm256_setzero_si256();
  const __m256i high_weights = _mm256_set1_epi32(load<int32_t>(high));
  const __m256i low_weights = _mm256_set1_epi32(load<int32_t>(low));
  const __m256i halves[2] = {_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)};
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const __m256i pairs = i % 2 == 0 ? _mm256_unpacklo_epi8(halves[i / 2], zero)
                                     : _mm256_unpackhi_epi8(halves[i / 2], zero);
    const __m256i by_high = _mm256_madd_epi16(pairs, high_weights);
    const __m256i by_low = _mm256_madd_epi16(pairs, low_weights);
    sums.high[i] = kFirst ? by_high : _mm256_add_epi32(sums.high[i], by_high);
    sums.low[i] = kFirst ? by_low : _mm256_add_epi32(sums.low[i], by_low);
  }
}

// With thousands of taps each half can wrap around, but their total always fits in 32 bits.
AVX2_INLINE __m256i total(__m256i high, __m256i low) {
  return _mm256_add_epi32(_mm256_slli_epi32(high, kLowBits), low);
}

// Has `sum` worked out here. GCC would otherwise make all products first, and run out of registers.
AVX2_INLINE void pin(__m256i& sum) { asm volatile("" : "+x"(sum)); }

AVX2_INLINE __m256i round_to_bytes(const __m256i (&totals)[4]) {
  // Keeps 7 fractional bits up to the 16-bit stage, where one instruction rounds 16 values.
  // Anything that saturates there is over 255 anyway.
  constexpr int kKept = 7;
  __m256i whole[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) whole[i] = _mm256_srai_epi32(totals[i], kWeightBits - kKept);
  const __m256i rounder = _mm256_set1_epi16(1 << (15 - kKept));
  return _mm256_packus_epi16(_mm256_mulhrs_epi16(_mm256_packs_epi32(whole[0], whole[1]), rounder),
                             _mm256_mulhrs_epi16(_mm256_packs_epi32(whole[2], whole[3]), rounder));
}

// kPairs is the number of pairs of taps, or 0 where it is only known at run time.
template <int kPairs>
AVX2_INLINE void convolve_row(const uint8_t* in, ptrdiff_t stride, int count, const int16_t* high,
                              const int16_t* low, size_t bytes, uint8_t* __restrict out) {
  const int last = (kPairs > 0 ? kPairs - 1 : (count - 1) / 2) * 2;
  // An odd last tap is paired with itself, under the zero weight that follows it.
  const ptrdiff_t last_partner = count % 2 == 0 ? stride : 0;
  for (size_t x = 0; x < bytes; x += kStrip) {
    Sums sums;
    const uint8_t* row = in + x + last * stride;
    add_pair<true>(sums, load256(row), load256(row + last_partner), high + last, low + last);
    row = in + x;
    for (int k = 0; k < last; k += 2, row += 2 * stride) {
      add_pair<false>(sums, load256(row), load256(row + stride), high + k, low + k);
    }
    __m256i totals[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) totals[i] = total(sums.high[i], sums.low[i]);
    store256(out + x, round_to_bytes(totals));
  }
}

AVX2 void convolve(const uint8_t* in, ptrdiff_t in_stride, const Filter& filter,
                   std::span<const Filter::Taps> outputs, size_t bytes, uint8_t* out,
                   ptrdiff_t out_stride) {
  for (const Filter::Taps taps : outputs) {
    const uint8_t* first = in + taps.first * in_stride;
    const int16_t* high = &filter.high[taps.weights];
    const int16_t* low = &filter.low[taps.weights];
    if (taps.count == 1) {  // A lone weight is 1.
      for (size_t x = 0; x < bytes; x += kStrip) store256(out + x, load256(first + x));
    } else if (taps.count == 2) {
      convolve_row<1>(first, in_stride, 2, high, low, bytes, out);
    } else if (taps.count <= 4) {
      convolve_row<2>(first, in_stride, taps.count, high, low, bytes, out);
    } else {
      convolve_row<0>(first, in_stride, taps.count, high, low, bytes, out);
    }
    out += out_stride;
  }
}

// One group of outputs, down all rows, so that its weights stay in registers.
template <int kPairs>
AVX2_INLINE void convolve_group(const Pixels in, const RowFilter::Group& group,
                                uint8_t* __restrict out, ptrdiff_t out_stride) {
  if constexpr (kPairs < RowFilter::kMostPairs) {
    if (group.pairs > kPairs) return convolve_group<kPairs + 1>(in, group, out, out_stride);
  }
  const __m256i picks[2] = {load256(&group.picks),
                            _mm256_add_epi16(load256(&group.picks), _mm256_set1_epi16(2))};
  __m256i weights[2 * kPairs];
#pragma GCC unroll 16
  for (int i = 0; i < 2 * kPairs; ++i) weights[i] = load256(group.weights + i);
  const uint8_t* row = in.data + group.firsts[0];
  const ptrdiff_t apart = group.firsts[1] - group.firsts[0];

  for (int y = 0; y < in.size.height; y += PlanarKernels::kRowsTogether) {
    __m256i totals[PlanarKernels::kRowsTogether];
#pragma GCC unroll 4
    for (int i = 0; i < PlanarKernels::kRowsTogether; ++i, row += in.stride) {
      __m256i high;
      __m256i low;
#pragma GCC unroll 8
      for (ptrdiff_t pair = 0; pair < kPairs; ++pair) {
        const uint8_t* window = row + pair / 2 * 4;
        const __m256i taps = _mm256_shuffle_epi8(
            _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(window + apart),
                                reinterpret_cast<const __m128i*>(window)),
            picks[pair % 2]);
        const __m256i by_high = _mm256_madd_epi16(taps, weights[2 * pair]);
        const __m256i by_low = _mm256_madd_epi16(taps, weights[2 * pair + 1]);
        high = pair == 0 ? by_high : _mm256_add_epi32(high, by_high);
        low = pair == 0 ? by_low : _mm256_add_epi32(low, by_low);
        pin(high);
        pin(low);
      }
      totals[i] = total(high, low);
      pin(totals[i]);
    }
    const __m256i bytes = round_to_bytes(totals);
    const __m128i left = _mm256_castsi256_si128(bytes);
    const __m128i right = _mm256_extracti128_si256(bytes, 1);
    store_two_rows(_mm_unpacklo_epi32(left, right), out + y * out_stride, out_stride);
    store_two_rows(_mm_unpackhi_epi32(left, right), out + (y + 2) * out_stride, out_stride);
  }
}

AVX2 void convolve_rows(const Pixels& in, const RowFilter& filter, uint8_t* out,
                        ptrdiff_t out_stride) {
  for (const RowFilter::Group& group : filter.groups()) {
    convolve_group<1>(in, group, out, out_stride);
    out += RowFilter::kOutputs;
  }
}

// Transposes the 16 x 16 bytes in each lane. Interleaving row i with row i + 8 rotates the bits
// of (row, column) by one place, so four rounds swap the two.
AVX2_INLINE void transpose_lanes(__m256i (&rows)[kTile]) {
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    __m256i next[kTile];
#pragma GCC unroll 8
    for (size_t i = 0; i < kTile / 2; ++i) {
      next[2 * i] = _mm256_unpacklo_epi8(rows[i], rows[i + kTile / 2]);
      next[2 * i + 1] = _mm256_unpackhi_epi8(rows[i], rows[i + kTile / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kTile; ++i) rows[i] = next[i];
  }
}

AVX2 void to_columns(const std::array<const uint8_t*, kStrip>& rows, size_t bytes, uint8_t* out) {
  for (size_t x = 0; x < bytes; x += kTile) {
    __m256i tile[kTile];
#pragma GCC unroll 16
    for (int y = 0; y < kTile; ++y) {
      tile[y] = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(rows[y + kTile] + x),
                                    reinterpret_cast<const __m128i*>(rows[y] + x));
    }
    transpose_lanes(tile);
#pragma GCC unroll 16
    for (int i = 0; i < kTile; ++i) store256(out + (x + i) * kStrip, tile[i]);
  }
}

AVX2 void to_rows(const uint8_t* in, ptrdiff_t in_stride, size_t columns, uint8_t* out,
                  ptrdiff_t out_stride) {
  for (size_t x = 0; x < columns; x += kTile, in += kTile * in_stride, out += kTile) {
    __m256i tile[kTile];
#pragma GCC unroll 16
    for (int i = 0; i < kTile; ++i) tile[i] = load256(in + i * in_stride);
    transpose_lanes(tile);
#pragma GCC unroll 16
    for (int y = 0; y < kTile; ++y) {
      _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(out + (y + kTile) * out_stride),
                           reinterpret_cast<__m128i*>(out + y * out_stride), tile[y]);
    }
  }
}

AVX2_INLINE __m128i to_bfloat16(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i half = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
  const __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(bits, half), 16);
  return _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
}

template <Dtype kDtype>
AVX2_INLINE void to_float_as(const uint8_t* in, size_t count, const Affine& affine, void* out) {
  // A batch is far larger than the cache, so its lines are written without being read first.
  // The lock that a thread takes to report its task done also orders these stores.
  [[maybe_unused]] const bool stream =
      reinterpret_cast<uintptr_t>(out) % 64 == 0 && count % 16 == 0;
  size_t i = 0;
  for (size_t phase = 0; i + 8 <= count; i += 8, phase = phase == 16 ? 0 : phase + 8) {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(in + i));
    const __m256 levels = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
    const __m256 values =
        _mm256_add_ps(_mm256_mul_ps(levels, _mm256_loadu_ps(&affine.scale[phase])),
                      _mm256_loadu_ps(&affine.bias[phase]));
    if constexpr (kDtype == Dtype::kFloat32) {
      if (stream) {
        _mm256_stream_ps(static_cast<float*>(out) + i, values);
      } else {
        _mm256_storeu_ps(static_cast<float*>(out) + i, values);
      }
    } else {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(static_cast<uint16_t*>(out) + i),
                       kDtype == Dtype::kFloat16
                           ? _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)
                           : to_bfloat16(values));
    }
  }
  if (i < count) finish_to_float(in, i, count, affine, kDtype, out);
}

AVX2 void to_float(const uint8_t* in, size_t count, const Affine& affine, Dtype dtype, void* out) {
  if (dtype == Dtype::kFloat32) return to_float_as<Dtype::kFloat32>(in, count, affine, out);
  if (dtype == Dtype::kFloat16) return to_float_as<Dtype::kFloat16>(in, count, affine, out);
  to_float_as<Dtype::kBfloat16>(in, count, affine, out);
}

}  // namespace

const Kernels* avx2_kernels() {
  static constexpr PlanarKernels kPlanar{avx2::ycbcr_to_planes, avx2::smooth_to_planes,
                                         convolve_rows, avx2::interleave};
  static constexpr Kernels kAvx2{
      "avx2",        convolve,          to_columns,         to_rows, to_float,
      avx2::unstuff, avx2::inverse_dct, avx2::ycbcr_to_rgb, nullptr, avx2::smooth_to_rgb,
      &kPlanar};
  // Every CPU that has AVX2 has F16C.
  const bool usable = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") &&
                      __builtin_cpu_supports("fma");
  return usable ? &kAvx2 : nullptr;
}

}  // namespace pyshard::image

#else

const pyshard::image::Kernels* pyshard::image::avx2_kernels() { return nullptr; }

#endif
