#include "image/kernels/kernels.h"

#ifdef __aarch64__

#include <arm_neon.h>

#include <algorithm>

#include "base/bytes.h"

namespace pyshard::image {
namespace {

int16x8_t round_to_levels(int32x4_t a, int32x4_t b) {
  return vcombine_s16(vmovn_s32(vrshrq_n_s32(a, kWeightBits)),
                      vmovn_s32(vrshrq_n_s32(b, kWeightBits)));
}

void convolve(const uint8_t* in, ptrdiff_t in_stride, const Filter& filter,
              std::span<const Filter::Taps> outputs, size_t bytes, uint8_t* out,
              ptrdiff_t out_stride) {
  for (const Filter::Taps taps : outputs) {
    for (size_t x = 0; x < bytes; x += kStrip) {
      int32x4_t sums[8] = {};
      const uint8_t* row = in + taps.first * in_stride + x;
      for (int k = 0; k < taps.count; ++k, row += in_stride) {
        const int32_t weight = filter.weights[taps.weights + k];
#pragma GCC unroll 4
        for (size_t i = 0; i < 4; ++i) {
          const int16x8_t levels = vreinterpretq_s16_u16(vmovl_u8(vld1_u8(row + 8 * i)));
          sums[2 * i] = vmlaq_n_s32(sums[2 * i], vmovl_s16(vget_low_s16(levels)), weight);
          sums[2 * i + 1] = vmlaq_n_s32(sums[2 * i + 1], vmovl_high_s16(levels), weight);
        }
      }
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) {
        vst1_u8(out + x + 8 * i, vqmovun_s16(round_to_levels(sums[2 * i], sums[2 * i + 1])));
      }
    }
    out += out_stride;
  }
}

constexpr int kWindow = 16;   // The pixels of which one channel fills a vector.
constexpr size_t kGroup = 4;  // The outputs whose sums fill a vector.

// The first input of the group of outputs that starts at `x`, and the one after its last.
std::pair<int, int> inputs_of_group(const Filter& filter, size_t x) {
  int first = filter.in_count;
  int end = 0;
  for (size_t i = x; i < std::min(x + kGroup, filter.outputs.size()); ++i) {
    first = std::min(first, filter.outputs[i].first);
    end = std::max(end, filter.outputs[i].first + filter.outputs[i].count);
  }
  return {std::min(first, end), end};
}

// Outputs whose taps all lie in one window. A table look-up picks one tap of each, and widens it.
struct Group {
  Group(const Filter& filter, size_t x) : first(inputs_of_group(filter, x).first) {
    constexpr uint32_t kZeroBytes = 0xffffff00;  // An index outside the table gives zero.
    for (size_t i = 0; i < kGroup && x + i < filter.outputs.size(); ++i) {
      const Filter::Taps& output = filter.outputs[x + i];
      taps = std::max(taps, output.count);
      for (int k = 0; k < output.count; ++k) {
        picks[k][i] = kZeroBytes + output.first - first + k;
        weights[k][i] = filter.weights[output.weights + k];
      }
    }
  }

  template <int kChannels>
  [[gnu::always_inline]] void weigh(const uint8_t* row, int32x4_t (&sums)[kChannels]) const {
    uint8x16x3_t window{};
    if constexpr (kChannels == 3) {
      window = vld3q_u8(row + ptrdiff_t{3} * first);
    } else {
      window.val[0] = vld1q_u8(row + first);
    }
    for (int k = 0; k < taps; ++k) {
      const uint8x16_t pick = vreinterpretq_u8_u32(vld1q_u32(picks[k]));
      const int32x4_t weight = vld1q_s32(weights[k]);
#pragma GCC unroll 3
      for (int c = 0; c < kChannels; ++c) {
        sums[c] = vmlaq_s32(sums[c], vreinterpretq_s32_u8(vqtbl1q_u8(window.val[c], pick)), weight);
      }
    }
  }

  int first;
  int taps = 0;
  uint32_t picks[kWindow][kGroup] = {};
  int32_t weights[kWindow][kGroup] = {};
};

// Writes the two groups of outputs that start at `x`, in each row.
template <int kChannels>
void convolve_groups(const Pixels in, const Filter& filter, size_t x, uint8_t* out,
                     ptrdiff_t out_stride, size_t pitch) {
  const Group left(filter, x);
  const Group right(filter, x + kGroup);
  out += pitch != 0 ? x : x * kChannels;
  for (int y = 0; y < in.size.height; ++y, out += out_stride) {
    int32x4_t sums[2][kChannels] = {};
    left.weigh(in.row(y), sums[0]);
    right.weigh(in.row(y), sums[1]);
    const auto levels = [&](int c) { return vqmovun_s16(round_to_levels(sums[0][c], sums[1][c])); };
    if constexpr (kChannels == 1) {
      vst1_u8(out, levels(0));
    } else if (pitch == 0) {
      const uint8x8x3_t pixels{{levels(0), levels(1), levels(2)}};
      vst3_u8(out, pixels);
    } else {
#pragma GCC unroll 3
      for (int c = 0; c < kChannels; ++c) vst1_u8(out + c * pitch, levels(c));
    }
  }
}

bool convolve_across(const Pixels& in, const Filter& filter, uint8_t* out, ptrdiff_t out_stride,
                     size_t plane_pitch) {
  const size_t width = filter.outputs.size();
  for (size_t x = 0; x < width; x += kGroup) {
    const auto [first, end] = inputs_of_group(filter, x);
    if (end - first > kWindow) return false;
  }
  const auto convolve_part = in.channels == 1 ? convolve_groups<1> : convolve_groups<3>;
  // Few enough rows for the cache to keep them from one group to the next.
  constexpr int kRows = 64;
  for (int y = 0; y < in.size.height; y += kRows) {
    const Pixels rows = in.crop({y, 0, std::min(kRows, in.size.height - y), in.size.width});
    for (size_t x = 0; x < width; x += 2 * kGroup) {
      convolve_part(rows, filter, x, out + y * out_stride, out_stride, plane_pitch);
    }
  }
  return true;
}

// Transposes 16 x 16 bytes. Interleaving row i with row i + 8 rotates the bits of (row, column)
// by one place, so four rounds swap the two.
template <typename RowAt>
void transpose_tile(RowAt row_at, uint8_t* out, ptrdiff_t out_stride) {
  uint8x16_t rows[kTile];
#pragma GCC unroll 16
  for (int i = 0; i < kTile; ++i) rows[i] = vld1q_u8(row_at(i));
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    uint8x16_t next[kTile];
#pragma GCC unroll 8
    for (size_t i = 0; i < kTile / 2; ++i) {
      next[2 * i] = vzip1q_u8(rows[i], rows[i + kTile / 2]);
      next[2 * i + 1] = vzip2q_u8(rows[i], rows[i + kTile / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kTile; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kTile; ++i) vst1q_u8(out + i * out_stride, rows[i]);
}

void to_columns(const std::array<const uint8_t*, kStrip>& rows, size_t bytes, uint8_t* out) {
  for (size_t x = 0; x < bytes; x += kTile) {
    for (int y = 0; y < kStrip; y += kTile) {
      transpose_tile([&](int i) { return rows[y + i] + x; }, out + x * kStrip + y, kStrip);
    }
  }
}

void to_rows(const uint8_t* in, ptrdiff_t in_stride, size_t columns, uint8_t* out,
             ptrdiff_t out_stride) {
  for (size_t x = 0; x < columns; x += kTile, in += kTile * in_stride) {
    for (int y = 0; y < kStrip; y += kTile) {
      transpose_tile([&](int i) { return in + i * in_stride + y; }, out + y * out_stride + x,
                     out_stride);
    }
  }
}

uint16x4_t to_bfloat16(float32x4_t values) {
  const uint32x4_t bits = vreinterpretq_u32_f32(values);
  const uint32x4_t odd = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
  return vaddhn_u32(bits, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
}

template <Dtype kDtype>
void to_float_as(const uint8_t* in, size_t count, const Affine& affine, void* out) {
  size_t i = 0;
  for (size_t phase = 0; i + 8 <= count; i += 8, phase = phase == 16 ? 0 : phase + 8) {
    const uint16x8_t levels = vmovl_u8(vld1_u8(in + i));
    const uint32x4_t halves[2] = {vmovl_u16(vget_low_u16(levels)), vmovl_high_u16(levels)};
    for (size_t j = 0; j < 8; j += 4) {
      const float32x4_t values =
          vaddq_f32(vmulq_f32(vcvtq_f32_u32(halves[j / 4]), vld1q_f32(&affine.scale[phase + j])),
                    vld1q_f32(&affine.bias[phase + j]));
      if constexpr (kDtype == Dtype::kFloat32) {
        vst1q_f32(static_cast<float*>(out) + i + j, values);
      } else {
        vst1_u16(static_cast<uint16_t*>(out) + i + j,
                 kDtype == Dtype::kFloat16 ? vreinterpret_u16_f16(vcvt_f16_f32(values))
                                           : to_bfloat16(values));
      }
    }
  }
  if (i < count) finish_to_float(in, i, count, affine, kDtype, out);
}

void to_float(const uint8_t* in, size_t count, const Affine& affine, Dtype dtype, void* out) {
  if (dtype == Dtype::kFloat32) return to_float_as<Dtype::kFloat32>(in, count, affine, out);
  if (dtype == Dtype::kFloat16) return to_float_as<Dtype::kFloat16>(in, count, affine, out);
  to_float_as<Dtype::kBfloat16>(in, count, affine, out);
}

}  // namespace

const Kernels* neon_kernels() {
  static constexpr Kernels kNeon{
      "neon",        convolve,          to_columns,         to_rows,         to_float,
      neon::unstuff, neon::inverse_dct, neon::ycbcr_to_rgb, convolve_across, neon::smooth_to_rgb};
  return &kNeon;
}

}  // namespace pyshard::image

#else

const pyshard::image::Kernels* pyshard::image::neon_kernels() { return nullptr; }

#endif
