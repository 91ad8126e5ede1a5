#include "image/kernels/jpeg.h"

#ifdef __aarch64__

#include <arm_neon.h>

#include <bit>
#include <cstring>

#include "base/bytes.h"

namespace pyshard::image::neon {
namespace {

using Lines = int16x8_t[kBlockSide];

int32x4_t add_weighted(int32x4_t sum, int16x4_t values, int weight) {
  if (weight > INT16_MAX) return vmlsl_n_s16(sum, values, static_cast<int16_t>(-weight));
  return weight == 0 ? sum : vmlal_n_s16(sum, values, static_cast<int16_t>(weight));
}

// Transforms 8 lines at once, from their frequencies to kSide pixels. The rest become zero.
template <int kSide, int kShift>
void pass(Lines& lines) {
  int16x4_t pixels[2][kBlockSide] = {};
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 4
    for (int i = 0; i < kSide / 2; ++i) {
      int32x4_t sums[2] = {vdupq_n_s32(1 << (kShift - 1)), vdupq_n_s32(0)};  // Even and odd.
#pragma GCC unroll 8
      for (int k = 0; k < kBlockSide; ++k) {
        const int16x4_t values = half == 0 ? vget_low_s16(lines[k]) : vget_high_s16(lines[k]);
        sums[k / 4] = add_weighted(sums[k / 4], values, Basis<kSide>::kWeights[i][k]);
      }
      pixels[half][i] = vmovn_s32(vshrq_n_s32(vaddq_s32(sums[0], sums[1]), kShift));
      pixels[half][kSide - 1 - i] = vmovn_s32(vshrq_n_s32(vsubq_s32(sums[0], sums[1]), kShift));
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kBlockSide; ++i) lines[i] = vcombine_s16(pixels[0][i], pixels[1][i]);
}

void transpose(Lines& lines) {
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    Lines next;
#pragma GCC unroll 4
    for (size_t i = 0; i < kBlockSide / 2; ++i) {
      next[2 * i] = vzip1q_s16(lines[i], lines[i + kBlockSide / 2]);
      next[2 * i + 1] = vzip2q_s16(lines[i], lines[i + kBlockSide / 2]);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kBlockSide; ++i) lines[i] = next[i];
  }
}

template <int kSide>
bool transform(const BlockRow row) {
  uint16x8_t largest = vdupq_n_u16(0);
  for (size_t block = 0; block < row.count; ++block) {
    Lines lines;
    uint16x8_t magnitudes = vdupq_n_u16(0);
#pragma GCC unroll 8
    for (size_t v = 0; v < kBlockSide; ++v) {
      const int16x8x2_t values = vld2q_s16(row.values + block * row.value_step + v / 2 * 16);
      lines[v] = vmulq_s16(values.val[v % 2], vld2q_s16(row.quantisation + v / 2 * 16).val[v % 2]);
      magnitudes = vqaddq_u16(magnitudes, vreinterpretq_u16_s16(vabsq_s16(lines[v])));
    }
    largest = vmaxq_u16(largest, magnitudes);

    pass<kSide, Basis<kSide>::kFirstShift>(lines);
    transpose(lines);
    pass<kSide, kSecondShift<kSide>>(lines);
    transpose(lines);
#pragma GCC unroll 8
    for (int y = 0; y < kSide; ++y) {
      const uint8x8_t levels = vqmovun_s16(vaddq_s16(lines[y], vdupq_n_s16(128)));
      std::memcpy(row.out + block * row.out_step + y * row.out_stride, &levels, kSide);
    }
  }
  return vmaxvq_u16(largest) <= kLargestColumn;
}

int16x8_t widen(const uint8_t* levels, uint8_t centre) {
  return vreinterpretq_s16_u16(vsubl_u8(vld1_u8(levels), vdup_n_u8(centre)));
}

int16x4_t green_of(int16x4_t cb, int16x4_t cr) {
  return vrshrn_n_s32(vmlal_n_s16(vmull_n_s16(cb, kGreenPerCb), cr, kGreenPerCr), 15);
}

// `blue` and `red` are centred on zero.
uint8x8x3_t to_rgb(int16x8_t luma, int16x8_t blue, int16x8_t red) {
  const int16x8_t green = vcombine_s16(green_of(vget_low_s16(blue), vget_low_s16(red)),
                                       green_of(vget_high_s16(blue), vget_high_s16(red)));
  return {{
      vqmovun_s16(vaddq_s16(vaddq_s16(luma, red), vqrdmulhq_n_s16(red, kRedPerCr))),
      vqmovun_s16(vaddq_s16(luma, green)),
      vqmovun_s16(vaddq_s16(vaddq_s16(luma, blue), vqrdmulhq_n_s16(blue, kBluePerCb))),
  }};
}

// Three times the near row, plus the far one.
int16x8_t blend_rows(const uint8_t* near, const uint8_t* far) {
  return vreinterpretq_s16_u16(vmlal_u8(vmovl_u8(vld1_u8(far)), vld1_u8(near), vdup_n_u8(3)));
}

int16x8_t blend_columns(int16x8_t own, int16x8_t neighbour, int16x8_t bias) {
  return vshrq_n_s16(vmlaq_n_s16(vaddq_s16(neighbour, bias), own, 3), 4);
}

template <bool kStartsRight>
void smooth_row(const uint8_t* y, const ChromaRows chroma, size_t count, uint8_t* out) {
  constexpr int kCentre = 128 * 16;
  const int16x8_t left_bias = vdupq_n_s16(static_cast<int16_t>(chroma.biases[0] - kCentre));
  const int16x8_t right_bias = vdupq_n_s16(static_cast<int16_t>(chroma.biases[1] - kCentre));
  int16x8_t before[2] = {blend_rows(chroma.near[0], chroma.far[0]),
                         blend_rows(chroma.near[1], chroma.far[1])};
  for (size_t x = 0; x < count; x += 16, out += 48) {
    int16x8x2_t smooth[2];  // For Cb and Cr, 16 pixels.
#pragma GCC unroll 2
    for (size_t c = 0; c < 2; ++c) {
      const int16x8_t next = blend_rows(chroma.near[c] + x / 2 + 8, chroma.far[c] + x / 2 + 8);
      const int16x8_t own = vextq_s16(before[c], next, 1);
      const int16x8_t after = vextq_s16(before[c], next, 2);
      const int16x8_t right = blend_columns(own, after, right_bias);
      smooth[c] = kStartsRight ? vzipq_s16(right, blend_columns(after, own, left_bias))
                               : vzipq_s16(blend_columns(own, before[c], left_bias), right);
      before[c] = next;
    }
    vst3_u8(out, to_rgb(widen(y + x, 0), smooth[0].val[0], smooth[1].val[0]));
    vst3_u8(out + 24, to_rgb(widen(y + x + 8, 0), smooth[0].val[1], smooth[1].val[1]));
  }
}

// Four bits for each byte, which are set if it is 0xff.
uint64_t find_ones(uint8x16_t bytes) {
  const uint16x8_t pairs = vreinterpretq_u16_u8(vceqq_u8(bytes, vdupq_n_u8(0xff)));
  return vget_lane_u64(vreinterpret_u64_u8(vshrn_n_u16(pairs, 4)), 0);
}

}  // namespace

uint8_t* unstuff(std::string_view& rest, uint8_t* out) {
  constexpr size_t kStep = 32;
  const uint8_t* in = unsigned_data(rest);
  const uint8_t* const end = in + rest.size();
  while (end - in > ptrdiff_t{kStep}) {
    const uint8x16_t low = vld1q_u8(in);
    const uint8x16_t high = vld1q_u8(in + 16);
    vst1q_u8(out, low);
    vst1q_u8(out + 16, high);
    if (find_ones(vmaxq_u8(low, high)) == 0) {
      in += kStep;
      out += kStep;
      continue;
    }
    const uint64_t in_low = find_ones(low);
    const size_t plain =
        in_low != 0 ? std::countr_zero(in_low) / 4 : 16 + std::countr_zero(find_ones(high)) / 4;
    if (in[plain + 1] != 0) break;
    in += plain + 2;
    out += plain + 1;
  }
  rest.remove_prefix(in - unsigned_data(rest));
  return scalar::unstuff(rest, out);
}

bool inverse_dct(const BlockRow& row) {
  if (row.side == 8) return transform<8>(row);
  return row.side == 4 ? transform<4>(row) : transform<2>(row);
}

void ycbcr_to_rgb(const uint8_t* y, const uint8_t* cb, const uint8_t* cr, size_t count,
                  uint8_t* out) {
  for (size_t x = 0; x < count; x += 8, out += 24) {
    vst3_u8(out, to_rgb(widen(y + x, 0), widen(cb + x, 128), widen(cr + x, 128)));
  }
}

void smooth_to_rgb(const uint8_t* y, const ChromaRows& chroma, size_t count, uint8_t* out) {
  if (chroma.starts_right) return smooth_row<true>(y, chroma, count, out);
  smooth_row<false>(y, chroma, count, out);
}

}  // namespace pyshard::image::neon

#endif
