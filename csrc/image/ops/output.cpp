#include "image/ops/output.h"

#include <cmath>
#include <cstring>
#include <numbers>

#include "base/hash.h"

namespace pyshard::image {
namespace {

// Box and Muller's method.
float standard_normal(Random& random) {
  const float radius = std::sqrt(-2 * std::log(static_cast<float>(1 - random.uniform())));
  return radius * std::cos(static_cast<float>(2 * std::numbers::pi * random.uniform()));
}

}  // namespace

Output::Output(const Format& format, Size size, int channels, void* destination)
    : dtype_(format.dtype),
      height_(size.height),
      channels_(channels),
      planes_(format.channels_last ? 1 : channels),
      values_per_row_(size_t{1} * size.width * channels / planes_),
      affine_(),
      destination_(static_cast<uint8_t*>(destination)) {
  for (int plane = 0; plane < planes_; ++plane) {
    for (size_t i = 0; i < Affine::kPeriod; ++i) {
      const size_t channel = planar() ? plane : i % channels;
      affine_[plane].scale[i] = format.scale[channel];
      affine_[plane].bias[i] = format.bias[channel];
    }
  }
}

void Output::write(const uint8_t* rows, ptrdiff_t stride, int first_row, int row_count) const {
  const auto to_float = kernels().to_float;
  const size_t out_stride = values_per_row_ * bytes_of(dtype_);
  for (int plane = 0; plane < planes_; ++plane) {
    const uint8_t* in = rows + plane * plane_pitch();
    uint8_t* out = destination_ + (size_t{1} * plane * height_ + first_row) * out_stride;
    for (int y = 0; y < row_count; ++y, in += stride, out += out_stride) {
      if (dtype_ == Dtype::kUint8) {
        std::memcpy(out, in, values_per_row_);
      } else {
        to_float(in, values_per_row_, affine_[plane], dtype_, out);
      }
    }
  }
}

void Output::erase(const Erasure& erasure) const {
  const auto& [rect, values, noise_seed] = erasure;
  const size_t pixel_step = channels_ / planes_;
  const size_t channel_step = planar() ? values_per_row_ * height_ : 1;
  Random random(noise_seed);
  for (int c = 0; c < channels_; ++c) {
    for (int y = rect.top; y < rect.bottom(); ++y) {
      for (int x = rect.left; x < rect.right(); ++x) {
        store_value(values ? (*values)[c] : standard_normal(random), dtype_, destination_,
                    c * channel_step + y * values_per_row_ + x * pixel_step);
      }
    }
  }
}

}  // namespace pyshard::image
