#include "image/kernels/jpeg.h"

#ifdef __x86_64__

#include "image/kernels/avx512.h"

namespace pyshard::image::avx512 {
namespace {

// Adds each pair of 16-bit values, multiplied by `a` and `b`.
AVX512_INLINE __m512i add_weighed(__m512i sum, __m512i pairs, int a, int b) {
  return _mm512_dpwssd_epi32(sum, pairs, _mm512_set1_epi32(b * 65536 + (a & 0xffff)));
}

AVX512_INLINE __m512i weigh(__m512i pairs, int a, int b) {
  return _mm512_madd_epi16(pairs, _mm512_set1_epi32(b * 65536 + (a & 0xffff)));
}

// Transforms the 8 lines of two blocks at once, from their pairs of frequencies.
AVX512_INLINE void pass(const __m512i (&in)[4], int shift, __m512i (&out)[kBlockSide]) {
  const __m512i half = _mm512_set1_epi32(1 << (shift - 1));
  const auto& weights = Basis<kBlockSide>::kWeights;
#pragma GCC unroll 2
  for (int i = 0; i < 2; ++i) {
    // Lines i and 3 - i share these two products.
    const __m512i outer = add_weighed(half, in[0], weights[i][0], weights[i][1]);
    const __m512i inner = weigh(in[1], weights[i][2], weights[i][3]);
#pragma GCC unroll 2
    for (int mirrored = 0; mirrored < 2; ++mirrored) {
      const int line = mirrored == 0 ? i : 3 - i;
      const auto& w = weights[line];
      const __m512i even =
          mirrored == 0 ? _mm512_add_epi32(outer, inner) : _mm512_sub_epi32(outer, inner);
      const __m512i odd = add_weighed(weigh(in[2], w[4], w[5]), in[3], w[6], w[7]);
      out[line] = _mm512_srai_epi32(_mm512_add_epi32(even, odd), shift);
      out[kBlockSide - 1 - line] = _mm512_srai_epi32(_mm512_sub_epi32(even, odd), shift);
    }
  }
}

// From rows of frequencies to pairs of frequencies for all rows.
AVX512_INLINE void turn(const __m512i (&rows)[kBlockSide], __m512i (&pairs)[4]) {
  // Lane 8 * block + 4 * p + y % 4 takes pair p or p + 2 of row y, from two packed vectors.
  const __m512i first = _mm512_setr_epi32(0, 2, 16, 18, 1, 3, 17, 19, 8, 10, 24, 26, 9, 11, 25, 27);
  const __m512i second = _mm512_add_epi32(first, _mm512_set1_epi32(4));
  const __m512i even = _mm512_setr_epi64(0, 1, 8, 9, 4, 5, 12, 13);
  const __m512i odd = _mm512_add_epi64(even, _mm512_set1_epi64(2));
  __m512i quarters[2][2];
#pragma GCC unroll 2
  for (size_t half = 0; half < 2; ++half) {
    const __m512i a = _mm512_packs_epi32(rows[4 * half], rows[4 * half + 1]);
    const __m512i b = _mm512_packs_epi32(rows[4 * half + 2], rows[4 * half + 3]);
    quarters[0][half] = _mm512_permutex2var_epi32(a, first, b);
    quarters[1][half] = _mm512_permutex2var_epi32(a, second, b);
  }
#pragma GCC unroll 4
  for (size_t p = 0; p < 4; ++p) {
    pairs[p] =
        _mm512_permutex2var_epi64(quarters[p / 2][0], p % 2 == 0 ? even : odd, quarters[p / 2][1]);
  }
}

// Where two vectors of four packed columns have each pixel of a block.
constexpr auto kToRows = indices([](int i) {
  const int y = i / kBlockSide;
  const int x = i % kBlockSide;
  return x / 4 * 64 + y / 4 * 16 + x % 4 * 4 + y % 4;
});

AVX512_INLINE void store_two_rows(__m128i rows, uint8_t* out, ptrdiff_t stride) {
  _mm_storel_epi64(reinterpret_cast<__m128i*>(out), rows);
  _mm_storeh_pi(reinterpret_cast<__m64*>(out + stride), _mm_castsi128_ps(rows));
}

AVX512_INLINE void store_blocks(const __m512i (&columns)[kBlockSide], uint8_t* out, size_t step,
                                ptrdiff_t stride) {
  __m512i halves[2];
#pragma GCC unroll 2
  for (size_t i = 0; i < 2; ++i) {
    halves[i] = _mm512_xor_si512(
        _mm512_packs_epi16(_mm512_packs_epi32(columns[4 * i], columns[4 * i + 1]),
                           _mm512_packs_epi32(columns[4 * i + 2], columns[4 * i + 3])),
        _mm512_set1_epi8(-128));
  }
#pragma GCC unroll 2
  for (int block = 0; block < 2; ++block, out += step) {
    const __m512i order =
        _mm512_add_epi8(load512(&kToRows), _mm512_set1_epi8(static_cast<char>(32 * block)));
    const __m512i rows = _mm512_permutex2var_epi8(halves[0], order, halves[1]);
    store_two_rows(_mm512_castsi512_si128(rows), out, stride);
    store_two_rows(_mm512_extracti32x4_epi32(rows, 1), out + 2 * stride, stride);
    store_two_rows(_mm512_extracti32x4_epi32(rows, 2), out + 4 * stride, stride);
    store_two_rows(_mm512_extracti32x4_epi32(rows, 3), out + 6 * stride, stride);
  }
}

AVX512_INLINE __m256i load_half(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

// Where packing red with green, and blue with itself, leaves byte `first` + i of 32 pixels.
template <int kFirst>
constexpr auto kToPixels = indices([](int i) {
  const int x = (kFirst + i) / 3 % 32;
  return x / 8 * 16 + x % 8 + std::array{0, 8, 64}[(kFirst + i) % 3];
});

// Writes 32 pixels. The chroma has 16 bits, and is centred on zero.
AVX512_INLINE void store_colours(const uint8_t* luma, __m512i cb, __m512i cr, uint8_t* out) {
  const __m512i y = _mm512_cvtepu8_epi16(load_half(luma));
  const __m512i half = _mm512_set1_epi32(1 << 14);
  const __m512i low = add_weighed(half, _mm512_unpacklo_epi16(cb, cr), kGreenPerCb, kGreenPerCr);
  const __m512i high = add_weighed(half, _mm512_unpackhi_epi16(cb, cr), kGreenPerCb, kGreenPerCr);
  const __m512i red = _mm512_add_epi16(_mm512_add_epi16(y, cr),
                                       _mm512_mulhrs_epi16(cr, _mm512_set1_epi16(kRedPerCr)));
  const __m512i green = _mm512_add_epi16(
      y, _mm512_packs_epi32(_mm512_srai_epi32(low, 15), _mm512_srai_epi32(high, 15)));
  const __m512i blue = _mm512_add_epi16(_mm512_add_epi16(y, cb),
                                        _mm512_mulhrs_epi16(cb, _mm512_set1_epi16(kBluePerCb)));
  const __m512i two = _mm512_packus_epi16(red, green);
  const __m512i third = _mm512_packus_epi16(blue, blue);
  _mm512_storeu_si512(out, _mm512_permutex2var_epi8(two, load512(&kToPixels<0>), third));
  _mm256_storeu_si256(
      reinterpret_cast<__m256i*>(out + 64),
      _mm512_castsi512_si256(_mm512_permutex2var_epi8(two, load512(&kToPixels<64>), third)));
}

// For each pixel, its own value of chroma and the neighbouring one.
template <int kFirst>
constexpr auto kNeighbours = indices([](int i) {
  const int x = kFirst + i / 2;
  return 1 + x / 2 + (i % 2 == 0 ? 0 : x % 2 * 2 - 1);
});

}  // namespace

AVX512 bool inverse_dct(const BlockRow& given) {
  if (given.side != kBlockSide) return avx2::inverse_dct(given);
  const BlockRow row = given;
  __m512i largest = _mm512_setzero_si512();
  for (size_t block = 0; block < row.count; block += 2) {
    const size_t next = block + 1 < row.count ? 1 : 0;  // An odd one is paired with itself.
    const int16_t* values = row.values + block * row.value_step;
    __m512i pairs[4];
    __m512i magnitudes = _mm512_setzero_si512();
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i) {
      const __m512i both =
          _mm512_inserti64x4(_mm512_castsi256_si512(load_half(values + 16 * i)),
                             load_half(values + next * row.value_step + 16 * i), 1);
      pairs[i] =
          _mm512_mullo_epi16(both, _mm512_broadcast_i64x4(load_half(row.quantisation + 16 * i)));
      const __m512i more = _mm512_abs_epi16(pairs[i]);
      magnitudes = i == 0 ? more : _mm512_adds_epu16(magnitudes, more);
    }
    magnitudes = _mm512_adds_epu16(magnitudes, _mm512_srli_epi32(magnitudes, 16));
    largest = _mm512_max_epu16(largest, magnitudes);

    __m512i lines[kBlockSide];
    pass(pairs, Basis<kBlockSide>::kFirstShift, lines);
    turn(lines, pairs);
    pass(pairs, kSecondShift<kBlockSide>, lines);
    store_blocks(lines, row.out + block * row.out_step, next * row.out_step, row.out_stride);
  }
  return _mm512_cmpgt_epu16_mask(largest, _mm512_set1_epi16(kLargestColumn)) == 0;
}

AVX512 void ycbcr_to_rgb(const uint8_t* y, const uint8_t* cb, const uint8_t* cr, size_t count,
                         uint8_t* out) {
  const __m512i centre = _mm512_set1_epi16(128);
  for (size_t x = 0; x < count; x += 32) {
    store_colours(y + x, _mm512_sub_epi16(_mm512_cvtepu8_epi16(load_half(cb + x)), centre),
                  _mm512_sub_epi16(_mm512_cvtepu8_epi16(load_half(cr + x)), centre), out + 3 * x);
  }
}

AVX512 void smooth_to_rgb(const uint8_t* y, const ChromaRows& given, size_t count, uint8_t* out) {
  const ChromaRows chroma = given;
  const int first = chroma.starts_right ? 1 : 0;
  const __m512i order = load512(chroma.starts_right ? &kNeighbours<1> : &kNeighbours<0>);
  constexpr int kCentre = 128 * 16;
  const __m512i bias = _mm512_set1_epi32((chroma.biases[1 - first] - kCentre) * 65536 +
                                         ((chroma.biases[first] - kCentre) & 0xffff));
  for (size_t x = 0; x < count; x += 32) {
    __m512i smooth[2];
#pragma GCC unroll 2
    for (size_t c = 0; c < 2; ++c) {
      const __m512i near =
          _mm512_permutexvar_epi8(order, _mm512_castsi256_si512(load_half(chroma.near[c] + x / 2)));
      const __m512i far =
          _mm512_permutexvar_epi8(order, _mm512_castsi256_si512(load_half(chroma.far[c] + x / 2)));
      const __m512i sum = _mm512_add_epi16(_mm512_maddubs_epi16(near, _mm512_set1_epi16(0x0309)),
                                           _mm512_maddubs_epi16(far, _mm512_set1_epi16(0x0103)));
      smooth[c] = _mm512_srai_epi16(_mm512_add_epi16(sum, bias), 4);
    }
    store_colours(y + x, smooth[0], smooth[1], out + 3 * x);
  }
}

}  // namespace pyshard::image::avx512

#endif
