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

// Both store 32 pixels from `x` on.
AVX2_INLINE void store_pixels(const __m256i (&rgb)[3], RgbRow out, size_t x) {
#pragma GCC unroll 3
  for (int c = 0; c < 3; ++c) store256(out.channel(c) + x, rgb[c]);
}

AVX2_INLINE void store_pixels(const __m256i (&rgb)[3], uint8_t* out, size_t x) {
  out += 3 * x;
  __m256i spread[3];
#pragma GCC unroll 3
  for (size_t c = 0; c < 3; ++c)
    spread[c] = _mm256_shuffle_epi8(rgb[c], in_both_lanes(kSpreads[c]));
#pragma GCC unroll 3
  for (size_t i = 0; i < 3; ++i) {
    const __m256i two =
        _mm256_blendv_epi8(spread[i], spread[(i + 1) % 3], in_both_lanes(kThirds[1]));
    _mm256_storeu2_m128i(reinterpret_cast<__m128i*>(out + 48 + 16 * i),
                         reinterpret_cast<__m128i*>(out + 16 * i),
                         _mm256_blendv_epi8(two, spread[(i + 2) % 3], in_both_lanes(kThirds[2])));
  }
}

// 32 values of 16 bits: the first eight of each lane's 16 pixels, and the other eight.
struct Widened {
  __m256i low;
  __m256i high;
};

AVX2_INLINE Widened widen(const uint8_t* levels, int16_t less) {
  const __m256i bytes = load256(levels);
  const __m256i zero = _mm256_setzero_si256();
  return {_mm256_sub_epi16(_mm256_unpacklo_epi8(bytes, zero), _mm256_set1_epi16(less)),
          _mm256_sub_epi16(_mm256_unpackhi_epi8(bytes, zero), _mm256_set1_epi16(less))};
}

template <typename Out>
AVX2_INLINE void store_colours(const Widened& y, const Widened& cb, const Widened& cr, Out out,
                               size_t x) {
  __m256i low[3];
  __m256i high[3];
  add_colour(y.low, cb.low, cr.low, low);
  add_colour(y.high, cb.high, cr.high, high);
  const __m256i rgb[3] = {_mm256_packus_epi16(low[0], high[0]),
                          _mm256_packus_epi16(low[1], high[1]),
                          _mm256_packus_epi16(low[2], high[2])};
  store_pixels(rgb, out, x);
}

template <typename Out>
AVX2_INLINE void convert(const uint8_t* y, const uint8_t* cb, const uint8_t* cr, size_t count,
                         Out out) {
  for (size_t x = 0; x < count; x += 32) {
    store_colours(widen(y + x, 0), widen(cb + x, 128), widen(cr + x, 128), out, x);
  }
}

// For eight pixels from kFirst, each one's own value of chroma and the neighbouring one.
template <int kFirst>
constexpr auto kNeighbours = [] {
  LaneBytes places{};
  for (int i = 0; i < 16; ++i) {
    const int x = kFirst + i / 2;
    places[i] = static_cast<int8_t>(1 + x / 2 + (i % 2 == 0 ? 0 : x % 2 * 2 - 1));
  }
  return places;
}();

// The second lane starts 16 pixels, and so eight values, after the first.
AVX2_INLINE __m256i load_chroma(const uint8_t* from) {
  return _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(from + 8),
                             reinterpret_cast<const __m128i*>(from));
}

AVX2_INLINE __m256i triangle(__m256i near, __m256i far, __m256i order, __m256i bias) {
  const __m256i sum = _mm256_add_epi16(
      _mm256_maddubs_epi16(_mm256_shuffle_epi8(near, order), _mm256_set1_epi16(0x0309)),
      _mm256_maddubs_epi16(_mm256_shuffle_epi8(far, order), _mm256_set1_epi16(0x0103)));
  return _mm256_srai_epi16(_mm256_add_epi16(sum, bias), 4);
}

template <typename Out>
AVX2_INLINE void smooth_and_convert(const uint8_t* y, const ChromaRows chroma, size_t count,
                                    Out out) {
  const int first = chroma.starts_right ? 1 : 0;
  const __m256i low = in_both_lanes(chroma.starts_right ? kNeighbours<1> : kNeighbours<0>);
  const __m256i high = in_both_lanes(chroma.starts_right ? kNeighbours<9> : kNeighbours<8>);
  constexpr int kCentre = 128 * 16;
  const __m256i bias = _mm256_set1_epi32((chroma.biases[1 - first] - kCentre) * 65536 +
                                         ((chroma.biases[first] - kCentre) & 0xffff));
  for (size_t x = 0; x < count; x += 32) {
    Widened smooth[2];
#pragma GCC unroll 2
    for (size_t c = 0; c < 2; ++c) {
      const __m256i near = load_chroma(chroma.near[c] + x / 2);
      const __m256i far = load_chroma(chroma.far[c] + x / 2);
      smooth[c] = {triangle(near, far, low, bias), triangle(near, far, high, bias)};
    }
    store_colours(widen(y + x, 0), smooth[0], smooth[1], out, x);
  }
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
  convert(y, cb, cr, count, out);
}

AVX2 void ycbcr_to_planes(const uint8_t* y, const uint8_t* cb, const uint8_t* cr, size_t count,
                          RgbRow out) {
  convert(y, cb, cr, count, out);
}

AVX2 void smooth_to_rgb(const uint8_t* y, const ChromaRows& chroma, size_t count, uint8_t* out) {
  smooth_and_convert(y, chroma, count, out);
}

AVX2 void smooth_to_planes(const uint8_t* y, const ChromaRows& chroma, size_t count, RgbRow out) {
  smooth_and_convert(y, chroma, count, out);
}

AVX2 void interleave(RgbRow in, size_t count, uint8_t* out) {
  for (size_t x = 0; x < count; x += 32) {
    const __m256i rgb[3] = {load256(in.channel(0) + x), load256(in.channel(1) + x),
                            load256(in.channel(2) + x)};
    store_pixels(rgb, out, x);
  }
}

}  // namespace pyshard::image::avx2

#endif
