#include "image/kernels/jpeg.h"

#ifdef __x86_64__

#include <bit>
#include <cstring>

#include "image/kernels/avx2.h"

namespace pyshard::image::avx2 {
namespace {

// Multiplies each pair of 16-bit values by `a` and `b`, and adds the two.
AVX2_INLINE __m256i weigh(__m256i pairs, int a, int b) {
  const int halving = a > INT16_MAX ? 1 : 0;
  const __m256i weights = _mm256_set1_epi32((b >> halving) * 65536 + ((a >> halving) & 0xffff));
  return _mm256_slli_epi32(_mm256_madd_epi16(pairs, weights), halving);
}

// Transforms 8 lines at once, from their pairs of frequencies.
template <int kSide>
AVX2_INLINE void pass(const __m256i (&in)[4], int shift, __m256i (&out)[kSide]) {
  const __m256i half = _mm256_set1_epi32(1 << (shift - 1));
#pragma GCC unroll 4
  for (int i = 0; i < kSide / 2; ++i) {
    const auto& w = Basis<kSide>::kWeights[i];
    __m256i even = _mm256_add_epi32(weigh(in[0], w[0], w[1]), half);
    if (w[2] > 0) even = _mm256_add_epi32(even, weigh(in[1], w[2], w[3]));
    if (w[2] < 0) even = _mm256_sub_epi32(even, weigh(in[1], -w[2], -w[3]));  // A shared product.
    const __m256i odd = _mm256_add_epi32(weigh(in[2], w[4], w[5]), weigh(in[3], w[6], w[7]));
    out[i] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), shift);
    out[kSide - 1 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), shift);
  }
}

template <int kChoice>
AVX2_INLINE __m256i pick(__m256i a, __m256i b) {
  return _mm256_castps_si256(
      _mm256_shuffle_ps(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b), kChoice));
}

// From rows of frequencies to pairs of frequencies for all rows. A small block's rows repeat.
template <int kSide>
AVX2_INLINE void turn(const __m256i (&rows)[kSide], __m256i (&pairs)[4]) {
  __m256i first[2];
  __m256i second[2];
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    const __m256i a = _mm256_packs_epi32(rows[4 * half % kSide], rows[(4 * half + 1) % kSide]);
    const __m256i b =
        _mm256_packs_epi32(rows[(4 * half + 2) % kSide], rows[(4 * half + 3) % kSide]);
    first[half] = pick<0x88>(a, b);
    second[half] = pick<0xdd>(a, b);
  }
  pairs[0] = _mm256_permute2x128_si256(first[0], first[1], 0x20);
  pairs[1] = _mm256_permute2x128_si256(second[0], second[1], 0x20);
  pairs[2] = _mm256_permute2x128_si256(first[0], first[1], 0x31);
  pairs[3] = _mm256_permute2x128_si256(second[0], second[1], 0x31);
}

// The levels of four columns, row by row.
template <int kSide>
AVX2_INLINE __m256i to_levels(const __m256i (&columns)[kSide], int first) {
  const __m256i by_column = _mm256_packs_epi16(
      _mm256_packs_epi32(columns[first], columns[first + 1]),
      _mm256_packs_epi32(columns[(first + 2) % kSide], columns[(first + 3) % kSide]));
  const __m256i order = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  return _mm256_xor_si256(_mm256_shuffle_epi8(by_column, order), _mm256_set1_epi8(-128));
}

AVX2_INLINE void store_two_rows(__m128i rows, uint8_t* out, ptrdiff_t stride) {
  _mm_storel_epi64(reinterpret_cast<__m128i*>(out), rows);
  _mm_storeh_pi(reinterpret_cast<__m64*>(out + stride), _mm_castsi128_ps(rows));
}

template <int kSide>
AVX2_INLINE void store_block(const __m256i (&columns)[kSide], uint8_t* out, ptrdiff_t stride) {
  const __m256i left = to_levels(columns, 0);
  if constexpr (kSide == 8) {
    const __m256i right = to_levels(columns, 4);
    const __m256i upper = _mm256_unpacklo_epi32(left, right);
    const __m256i lower = _mm256_unpackhi_epi32(left, right);
    store_two_rows(_mm256_castsi256_si128(upper), out, stride);
    store_two_rows(_mm256_castsi256_si128(lower), out + 2 * stride, stride);
    store_two_rows(_mm256_extracti128_si256(upper, 1), out + 4 * stride, stride);
    store_two_rows(_mm256_extracti128_si256(lower, 1), out + 6 * stride, stride);
  } else {
    uint32_t rows[4];
    _mm_storeu_si128(reinterpret_cast<__m128i*>(rows), _mm256_castsi256_si128(left));
    for (int y = 0; y < kSide; ++y) std::memcpy(out + y * stride, &rows[y], kSide);
  }
}

template <int kSide>
AVX2_INLINE bool transform(const BlockRow row) {
  __m256i largest = _mm256_setzero_si256();
  for (size_t block = 0; block < row.count; ++block) {
    __m256i pairs[4];
    __m256i magnitudes = _mm256_setzero_si256();
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i) {
      pairs[i] = _mm256_mullo_epi16(load256(row.values + block * row.value_step + 16 * i),
                                    load256(row.quantisation + 16 * i));
      const __m256i more = _mm256_abs_epi16(pairs[i]);
      magnitudes = i == 0 ? more : _mm256_adds_epu16(magnitudes, more);
    }
    magnitudes = _mm256_adds_epu16(magnitudes, _mm256_srli_epi32(magnitudes, 16));
    largest = _mm256_max_epu16(largest, magnitudes);

    __m256i lines[kSide];
    pass(pairs, Basis<kSide>::kFirstShift, lines);
    turn(lines, pairs);
    pass(pairs, kSecondShift<kSide>, lines);
    store_block(lines, row.out + block * row.out_step, row.out_stride);
  }
  const __m256i excess = _mm256_subs_epu16(largest, _mm256_set1_epi16(kLargestColumn));
  return _mm256_testz_si256(excess, excess) != 0;
}

using LaneBytes = std::array<int8_t, 16>;

// 16 pixels fill three lanes. Since 3 and 16 share no factor, one shuffle moves all values of a
// channel to their places within their lanes.
constexpr auto kSpreads = [] {
  std::array<LaneBytes, 3> spreads{};
  for (int i = 0; i < 48; ++i) spreads[i % 3][i % 16] = static_cast<int8_t>(i / 3);
  return spreads;
}();

constexpr auto kThirds = [] {
  std::array<LaneBytes, 3> masks{};
  for (int i = 0; i < 16; ++i) masks[i % 3][i] = -1;
  return masks;
}();

AVX2_INLINE __m256i in_both_lanes(const LaneBytes& bytes) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(&bytes)));
}

AVX2_INLINE void add_colour(__m256i y, __m256i cb, __m256i cr, __m256i (&rgb)[3]) {
  const __m256i half = _mm256_set1_epi32(1 << 14);
  const __m256i low = weigh(_mm256_unpacklo_epi16(cb, cr), kGreenPerCb, kGreenPerCr);
  const __m256i high = weigh(_mm256_unpackhi_epi16(cb, cr), kGreenPerCb, kGreenPerCr);
  rgb[0] = _mm256_add_epi16(_mm256_add_epi16(y, cr),
                            _mm256_mulhrs_epi16(cr, _mm256_set1_epi16(kRedPerCr)));
  rgb[1] =
      _mm256_add_epi16(y, _mm256_packs_epi32(_mm256_srai_epi32(_mm256_add_epi32(low, half), 15),
                                             _mm256_srai_epi32(_mm256_add_epi32(high, half), 15)));
  rgb[2] = _mm256_add_epi16(_mm256_add_epi16(y, cb),
                            _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(kBluePerCb)));
}

}  // namespace

AVX2 uint8_t* unstuff(std::string_view& rest, uint8_t* out) {
  constexpr size_t kStep = 64;
  const __m256i ones = _mm256_set1_epi8(-1);
  const char* in = rest.data();
  const char* const end = in + rest.size();
  while (end - in > ptrdiff_t{kStep}) {
    uint64_t found = 0;
    for (size_t half = 0; half < kStep; half += 32) {
      const __m256i bytes = load256(in + half);
      store256(out + half, bytes);
      found |= uint64_t{static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, ones)))}
               << half;
    }
    if (found == 0) {
      in += kStep;
      out += kStep;
      continue;
    }
    const size_t plain = std::countr_zero(found);
    if (in[plain + 1] != 0) break;
    in += plain + 2;
    out += plain + 1;
  }
  rest = {in, end};
  return scalar::unstuff(rest, out);
}

AVX2 bool inverse_dct(const BlockRow& row) {
  if (row.side == 8) return transform<8>(row);
  return row.side == 4 ? transform<4>(row) : transform<2>(row);
}

AVX2 void ycbcr_to_rgb(const uint8_t* y, const uint8_t* cb, const uint8_t* cr, size_t count,
                       uint8_t* out) {
  const __m256i zero = _mm256_setzero_si256();
  const __m256i centre = _mm256_set1_epi16(128);
  for (size_t x = 0; x < count; x += 32, out += 96) {
    const __m256i luma = load256(y + x);
    const __m256i blue = load256(cb + x);
    const __m256i red = load256(cr + x);
    __m256i low[3];
    __m256i high[3];
    add_colour(_mm256_unpacklo_epi8(luma, zero),
               _mm256_sub_epi16(_mm256_unpacklo_epi8(blue, zero), centre),
               _mm256_sub_epi16(_mm256_unpacklo_epi8(red, zero), centre), low);
    add_colour(_mm256_unpackhi_epi8(luma, zero),
               _mm256_sub_epi16(_mm256_unpackhi_epi8(blue, zero), centre),
               _mm256_sub_epi16(_mm256_unpackhi_epi8(red, zero), centre), high);
    __m256i spread[3];
#pragma GCC unroll 3
    for (size_t c = 0; c < 3; ++c) {
      spread[c] =
          _mm256_shuffle_epi8(_mm256_packus_epi16(low[c], high[c]), in_both_lanes(kSpreads[c]));
    }
#pragma GCC unroll 3
    for (size_t i = 0; i < 3; ++i) {
      const __m256i two =
          _mm256_blendv_epi8(spread[i], spread[(i + 1) % 3], in_both_lanes(kThirds[1]));
      _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(out + 48 + 16 * i),
                           reinterpret_cast<__m128i*>(out + 16 * i),
                           _mm256_blendv_epi8(two, spread[(i + 2) % 3], in_both_lanes(kThirds[2])));
    }
  }
}

}  // namespace pyshard::image::avx2

#endif
