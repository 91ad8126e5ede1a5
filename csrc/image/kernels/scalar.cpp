#include <algorithm>
#include <bit>
#include <cmath>

#include "base/bytes.h"
#include "image/kernels/kernels.h"

namespace pyshard::image {
namespace {

void convolve(const uint8_t* in, ptrdiff_t in_stride, const Filter& filter,
              std::span<const Filter::Taps> outputs, size_t bytes, uint8_t* out,
              ptrdiff_t out_stride) {
  for (const Filter::Taps& taps : outputs) {
    for (size_t x = 0; x < bytes; x += kStrip) {
      std::array<int32_t, kStrip> sums;
      sums.fill(1 << (kWeightBits - 1));
      for (int k = 0; k < taps.count; ++k) {
        const uint8_t* row = in + (taps.first + k) * in_stride + x;
        const int32_t weight = filter.weights[taps.weights + k];
        for (int i = 0; i < kStrip; ++i) sums[i] += row[i] * weight;
      }
      for (int i = 0; i < kStrip; ++i) {
        out[x + i] = static_cast<uint8_t>(std::clamp(sums[i] >> kWeightBits, 0, 255));
      }
    }
    out += out_stride;
  }
}

void to_columns(const std::array<const uint8_t*, kStrip>& rows, size_t bytes, uint8_t* out) {
  for (size_t x = 0; x < round_up(bytes, kTile); ++x) {
    for (int y = 0; y < kStrip; ++y) out[x * kStrip + y] = rows[y][x];
  }
}

void to_rows(const uint8_t* in, ptrdiff_t in_stride, size_t columns, uint8_t* out,
             ptrdiff_t out_stride) {
  for (size_t x = 0; x < round_up(columns, kTile); ++x, in += in_stride) {
    for (int y = 0; y < kStrip; ++y) (out + y * out_stride)[x] = in[y];
  }
}

// Drops the low `bits`, rounding to nearest and ties to even.
uint32_t shorten(uint32_t value, int bits) {
  return (value + (1U << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

uint16_t to_bfloat16(float value) {
  return static_cast<uint16_t>(shorten(std::bit_cast<uint32_t>(value), 16));
}

uint16_t to_float16(float value) {
  constexpr uint32_t kInfinity = 0x7c00;
  constexpr uint32_t kBiasDifference = (127 - 15) << 23;
  const float magnitude = std::abs(value);
  const uint32_t bits =
      magnitude < 0x1p-14F  // Subnormal: a count of steps of 2^-24.
          ? static_cast<uint32_t>(std::nearbyint(magnitude * 0x1p24F))
          : std::min(shorten(std::bit_cast<uint32_t>(magnitude) - kBiasDifference, 13), kInfinity);
  return static_cast<uint16_t>(bits | (std::signbit(value) ? 0x8000 : 0));
}

void to_float(const uint8_t* in, size_t count, const Affine& affine, Dtype dtype, void* out) {
  finish_to_float(in, 0, count, affine, dtype, out);
}

}  // namespace

void store_value(float value, Dtype dtype, void* out, size_t i) {
  if (dtype == Dtype::kFloat32) {
    static_cast<float*>(out)[i] = value;
  } else if (dtype == Dtype::kUint8) {
    static_cast<uint8_t*>(out)[i] = static_cast<uint8_t>(value);
  } else {
    static_cast<uint16_t*>(out)[i] =
        dtype == Dtype::kFloat16 ? to_float16(value) : to_bfloat16(value);
  }
}

void finish_to_float(const uint8_t* in, size_t first, size_t count, const Affine& affine,
                     Dtype dtype, void* out) {
  for (size_t i = first; i < count; ++i) {
    const size_t phase = i % Affine::kPeriod;
    store_value(static_cast<float>(in[i]) * affine.scale[phase] + affine.bias[phase], dtype, out,
                i);
  }
}

const Kernels& scalar_kernels() {
  static constexpr Kernels kScalar{
      "scalar", convolve,        to_columns,          to_rows,
      to_float, scalar::unstuff, scalar::inverse_dct, scalar::ycbcr_to_rgb};
  return kScalar;
}

}  // namespace pyshard::image
