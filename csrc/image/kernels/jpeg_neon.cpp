#include "image/kernels/jpeg.h"

#ifdef __aarch64__

#include <arm_neon.h>

#include <cstring>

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

}  // namespace

bool inverse_dct(const BlockRow& row) {
  if (row.side == 8) return transform<8>(row);
  return row.side == 4 ? transform<4>(row) : transform<2>(row);
}

void ycbcr_to_rgb(const uint8_t* y, const uint8_t* cb, const uint8_t* cr, size_t count,
                  uint8_t* out) {
  for (size_t x = 0; x < count; x += 8, out += 24) {
    const int16x8_t luma = widen(y + x, 0);
    const int16x8_t blue = widen(cb + x, 128);
    const int16x8_t red = widen(cr + x, 128);
    const int16x8_t green = vcombine_s16(green_of(vget_low_s16(blue), vget_low_s16(red)),
                                         green_of(vget_high_s16(blue), vget_high_s16(red)));
    const uint8x8x3_t rgb{{
        vqmovun_s16(vaddq_s16(vaddq_s16(luma, red), vqrdmulhq_n_s16(red, kRedPerCr))),
        vqmovun_s16(vaddq_s16(luma, green)),
        vqmovun_s16(vaddq_s16(vaddq_s16(luma, blue), vqrdmulhq_n_s16(blue, kBluePerCb))),
    }};
    vst3_u8(out, rgb);
  }
}

}  // namespace pyshard::image::neon

#endif
