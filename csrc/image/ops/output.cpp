#include "image/ops/output.h"

#include <cstring>

#include "image/kernels/vectorize.h"
#include "image/ops/distributions.h"

namespace pyshard::image {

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

void Output::write_floats(const float* levels, int row) const {
  const size_t step = pixel_step();
  const size_t width = values_per_row_ / step;
  for (int c = 0; c < channels_; ++c) {
    const float scale = affine_[planar() ? c : 0].scale[c];
    const float bias = affine_[planar() ? c : 0].bias[c];
    const auto value = [=](size_t x) { return levels[x * kLanes + c] * scale + bias; };
    const size_t first = c * channel_step() + row * values_per_row_;
    if (dtype_ != Dtype::kFloat32) {
      for (size_t x = 0; x < width; ++x) {
        store_value(value(x), dtype_, destination_, first + x * step);
      }
      continue;
    }
    float* __restrict out = reinterpret_cast<float*>(destination_) + first;
    vectorized([&] {
      if (step == 1) {  // The compiler vectorises this case.
        for (size_t x = 0; x < width; ++x) out[x] = value(x);
      } else {
        for (size_t x = 0; x < width; ++x) out[x * step] = value(x);
      }
    });
  }
}

void Output::erase(const Erasure& erasure) const {
  const auto& [rect, values, noise_seed, quantiles] = erasure;
  Random random(noise_seed);
  const auto noise = [&random, table = quantiles] {
    return table != nullptr ? table[random.bits() % kQuantiles] : standard_normal(random);
  };
  for (int c = 0; c < channels_; ++c) {
    for (int y = rect.top; y < rect.bottom(); ++y) {
      for (int x = rect.left; x < rect.right(); ++x) {
        store_value(values ? (*values)[c] : noise(), dtype_, destination_,
                    c * channel_step() + y * values_per_row_ + x * pixel_step());
      }
    }
  }
}

}  // namespace pyshard::image
