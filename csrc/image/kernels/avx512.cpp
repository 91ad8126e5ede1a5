// A weight is three signed bytes here, so that one instruction takes a byte of four taps' weights.
#include "image/kernels/kernels.h"

#ifdef __x86_64__

#include <algorithm>

#include "image/kernels/avx512.h"

namespace pyshard::image {
namespace {

constexpr int kQuad = 4;
constexpr int kRounding = 1 << (kWeightBits - 1 - 16);  // In units of the highest byte.

AVX512_INLINE __m512i to_digits(__m512i weights) {
  const __m512i bias = _mm512_set1_epi32(0x808080);
  return _mm512_xor_si512(_mm512_add_epi32(weights, bias), bias);
}

// Each 32-bit lane has four taps, and each digit's lanes have their weights' byte, the lowest
// first.
template <int kQuads>
AVX512_INLINE __m512i weigh(const __m512i (&taps)[kQuads], const __m512i (&digits)[kQuads][3]) {
  __m512i sum = _mm512_set1_epi32(kRounding);
#pragma GCC unroll 3
  for (int digit = 2; digit >= 0; --digit) {
#pragma GCC unroll 4
    for (int q = 0; q < kQuads; ++q) sum = _mm512_dpbusd_epi32(sum, taps[q], digits[q][digit]);
    sum = digit > 0 ? _mm512_slli_epi32(sum, 8) : _mm512_srai_epi32(sum, kWeightBits);
  }
  return sum;
}

AVX512_INLINE __m512i to_bytes(__m512i a, __m512i b, __m512i c, __m512i d) {
  return _mm512_packus_epi16(_mm512_packs_epi32(a, b), _mm512_packs_epi32(c, d));
}

template <int kQuads>
AVX512_INLINE void convolve_row(const uint8_t* in, ptrdiff_t stride, int count,
                                const int32_t* weights, size_t bytes, uint8_t* __restrict out) {
  __m512i digits[kQuads][3];
  const uint8_t* rows[kQuads][kQuad];
#pragma GCC unroll 4
  for (int q = 0; q < kQuads; ++q, weights += kQuad) {
    const __m512i four = to_digits(
        _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(weights))));
#pragma GCC unroll 3
    for (int d = 0; d < 3; ++d) {
      digits[q][d] = _mm512_shuffle_epi8(four, _mm512_set1_epi32(0x0c080400 + d * 0x01010101));
    }
#pragma GCC unroll 4
    for (int k = 0; k < kQuad; ++k) rows[q][k] = in + std::min(q * kQuad + k, count - 1) * stride;
  }
  for (size_t x = 0; x < bytes; x += 64) {
    const __mmask8 wanted = bytes - x > kStrip ? 0xff : 0x0f;
    __m512i taps[4][kQuads];
#pragma GCC unroll 4
    for (int q = 0; q < kQuads; ++q) {
      __m512i row[kQuad];
#pragma GCC unroll 4
      for (int k = 0; k < kQuad; ++k) row[k] = _mm512_maskz_loadu_epi64(wanted, rows[q][k] + x);
      const __m512i low[2] = {_mm512_unpacklo_epi8(row[0], row[1]),
                              _mm512_unpacklo_epi8(row[2], row[3])};
      const __m512i high[2] = {_mm512_unpackhi_epi8(row[0], row[1]),
                               _mm512_unpackhi_epi8(row[2], row[3])};
      taps[0][q] = _mm512_unpacklo_epi16(low[0], low[1]);
      taps[1][q] = _mm512_unpackhi_epi16(low[0], low[1]);
      taps[2][q] = _mm512_unpacklo_epi16(high[0], high[1]);
      taps[3][q] = _mm512_unpackhi_epi16(high[0], high[1]);
    }
    _mm512_mask_storeu_epi64(out + x, wanted,
                             to_bytes(weigh(taps[0], digits), weigh(taps[1], digits),
                                      weigh(taps[2], digits), weigh(taps[3], digits)));
  }
}

AVX512 void convolve(const uint8_t* in, ptrdiff_t in_stride, const Filter& filter,
                     std::span<const Filter::Taps> outputs, size_t bytes, uint8_t* out,
                     ptrdiff_t out_stride) {
  for (const Filter::Taps& taps : outputs) {
    const uint8_t* first = in + taps.first * in_stride;
    const int32_t* weights = &filter.weights[taps.weights];
    if (taps.count <= kQuad) {
      convolve_row<1>(first, in_stride, taps.count, weights, bytes, out);
    } else if (taps.count <= 2 * kQuad) {
      convolve_row<2>(first, in_stride, taps.count, weights, bytes, out);
    } else if (taps.count <= 3 * kQuad) {
      convolve_row<3>(first, in_stride, taps.count, weights, bytes, out);
    } else if (taps.count <= 4 * kQuad) {
      convolve_row<4>(first, in_stride, taps.count, weights, bytes, out);
    } else {
      avx2_kernels()->convolve(in, in_stride, filter, {&taps, 1}, bytes, out, out_stride);
    }
    out += out_stride;
  }
}

// kTile outputs, whose taps are picked from a window of two vectors.
struct Tile {
  std::span<const Filter::Taps> outputs;
  int first;  // The window's first pixel.
  int reach;  // The pixels from there that hold the first four taps of each output.
  int taps;

  explicit Tile(std::span<const Filter::Taps> all)
      : outputs(all.first(std::min<size_t>(all.size(), kTile))),
        first(std::min(outputs.front().first, outputs.back().first)),
        reach(std::max(outputs.front().first, outputs.back().first) - first + kQuad),
        taps(std::ranges::max(outputs, {}, &Filter::Taps::count).count) {}
};

// Where `to_bytes` leaves a pixel's channel.
constexpr int packed_place(int x, int channel) { return x / 4 * 16 + channel * 4 + x % 4; }
constexpr auto kToPlanes = indices([](int i) { return packed_place(i % kTile, i / kTile); });
constexpr auto kToPixels = indices([](int i) { return packed_place(i / 3 % kTile, i % 3); });

template <int kQuads, int kChannels>
AVX512_INLINE void convolve_tile(const Pixels in, const Filter& filter, const Tile& tile,
                                 uint8_t* __restrict out, ptrdiff_t out_stride, size_t pitch) {
  alignas(64) std::array<int32_t, kTile> places{};
  alignas(64) std::array<std::array<int32_t, size_t{kTile} * kQuad>, kQuads> weights{};
  for (size_t x = 0; x < tile.outputs.size(); ++x) {
    const Filter::Taps& taps = tile.outputs[x];
    places[x] = ((taps.first - tile.first) * 0x01010101 + 0x03020100) * kChannels;
    for (size_t q = 0; q < kQuads; ++q) {
      std::copy_n(&filter.weights[taps.weights + q * kQuad], kQuad, &weights[q][x * kQuad]);
    }
  }
  __m512i digits[kQuads][3];
#pragma GCC unroll 4
  for (int q = 0; q < kQuads; ++q) {
    static constexpr auto kLowest = indices([](int i) { return 4 * i; });
    __m512i all[4];
    for (size_t i = 0; i < 4; ++i) all[i] = to_digits(load512(&weights[q][16 * i]));
#pragma GCC unroll 3
    for (size_t d = 0; d < 3; ++d) {
      const __m512i bytes =
          _mm512_add_epi8(load512(&kLowest), _mm512_set1_epi8(static_cast<char>(d)));
      digits[q][d] = _mm512_mask_blend_epi64(0xf0, _mm512_permutex2var_epi8(all[0], bytes, all[1]),
                                             _mm512_permutex2var_epi8(all[2], bytes, all[3]));
    }
  }
  __m512i picks[kChannels];
  for (int c = 0; c < kChannels; ++c) {
    picks[c] = _mm512_add_epi8(load512(&places), _mm512_set1_epi8(static_cast<char>(c)));
  }
  const __m512i order = load512(kChannels == 1 || pitch != 0 ? &kToPlanes : &kToPixels);
  const size_t step = pitch != 0 ? pitch : kTile;

  for (int y = 0; y < in.size.height; ++y, out += out_stride) {
    const uint8_t* window = in.row(y) + ptrdiff_t{tile.first} * kChannels;
    __m512i taps[kChannels][kQuads];
#pragma GCC unroll 4
    for (int q = 0; q < kQuads; ++q, window += ptrdiff_t{kQuad} * kChannels) {
      const __m512i left = load512(window);
      const __m512i right = load512(window + 64);
#pragma GCC unroll 3
      for (int c = 0; c < kChannels; ++c) {
        taps[c][q] = _mm512_permutex2var_epi8(left, picks[c], right);
      }
    }
    __m512i sums[3];
#pragma GCC unroll 3
    for (int c = 0; c < 3; ++c)
      sums[c] = c < kChannels ? weigh(taps[c % kChannels], digits) : sums[0];
    const __m512i bytes =
        _mm512_permutexvar_epi8(order, to_bytes(sums[0], sums[1], sums[2], sums[2]));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm512_castsi512_si128(bytes));
    if constexpr (kChannels == 3) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out + step), _mm512_extracti32x4_epi32(bytes, 1));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out + 2 * step),
                       _mm512_extracti32x4_epi32(bytes, 2));
    }
  }
}

template <int kChannels>
AVX512_INLINE bool convolve_tiles(const Pixels& in, const Filter& filter, uint8_t* out,
                                  ptrdiff_t out_stride, size_t pitch) {
  constexpr int kWindow = 128;
  const std::span outputs(filter.outputs);
  for (size_t x = 0; x < outputs.size(); x += kTile) {
    const Tile tile(outputs.subspan(x));
    if (tile.reach * kChannels > kWindow || tile.taps > 3 * kQuad) return false;
  }
  // Few enough rows for the cache to keep them from one tile to the next.
  constexpr int kRows = 64;
  for (int y = 0; y < in.size.height; y += kRows) {
    const Pixels rows = in.crop({y, 0, std::min(kRows, in.size.height - y), in.size.width});
    for (size_t x = 0; x < outputs.size(); x += kTile) {
      const Tile tile(outputs.subspan(x));
      uint8_t* to = out + y * out_stride + (pitch != 0 ? x : x * kChannels);
      if (tile.taps <= kQuad) {
        convolve_tile<1, kChannels>(rows, filter, tile, to, out_stride, pitch);
      } else if (tile.taps <= 2 * kQuad) {
        convolve_tile<2, kChannels>(rows, filter, tile, to, out_stride, pitch);
      } else {
        convolve_tile<3, kChannels>(rows, filter, tile, to, out_stride, pitch);
      }
    }
  }
  return true;
}

AVX512 bool convolve_across(const Pixels& in, const Filter& filter, uint8_t* out,
                            ptrdiff_t out_stride, size_t plane_pitch) {
  return in.channels == 1 ? convolve_tiles<1>(in, filter, out, out_stride, 0)
                          : convolve_tiles<3>(in, filter, out, out_stride, plane_pitch);
}

// One store fills a cache line. See the AVX2 kernel, which takes all other cases.
AVX512 void to_float(const uint8_t* in, size_t count, const Affine& affine, Dtype dtype,
                     void* out) {
  if (dtype != Dtype::kFloat32 || reinterpret_cast<uintptr_t>(out) % 64 != 0 || count % 16 != 0) {
    return avx2_kernels()->to_float(in, count, affine, dtype, out);
  }
  // Sixteen values on, the channels have moved by one.
  for (size_t i = 0, phase = 0; i < count; i += 16, phase = phase == 2 ? 0 : phase + 1) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + i));
    const __m512 levels = _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(bytes));
    _mm512_stream_ps(static_cast<float*>(out) + i,
                     _mm512_add_ps(_mm512_mul_ps(levels, _mm512_loadu_ps(&affine.scale[phase])),
                                   _mm512_loadu_ps(&affine.bias[phase])));
  }
}

}  // namespace

const Kernels* avx512_kernels() {
  static const bool usable =
      avx2_kernels() != nullptr && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni");
  if (!usable) return nullptr;
  static const Kernels kAvx512{"avx512",
                               convolve,
                               avx2_kernels()->to_columns,
                               avx2_kernels()->to_rows,
                               to_float,
                               avx2::unstuff,
                               avx512::inverse_dct,
                               avx512::ycbcr_to_rgb,
                               convolve_across,
                               avx512::smooth_to_rgb};
  return &kAvx512;
}

}  // namespace pyshard::image

#else

const pyshard::image::Kernels* pyshard::image::avx512_kernels() { return nullptr; }

#endif
