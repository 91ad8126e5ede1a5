// The last pass: rows of 8-bit pixels become the values of a tensor, in its own memory.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "image/core/colour.h"
#include "image/core/pixels.h"
#include "image/kernels/kernels.h"

namespace pyshard::image {

struct Format {
  Dtype dtype = Dtype::kUint8;
  bool channels_last = false;
  // For floating-point types: value = level * scale + bias, by channel.
  Values scale{1, 1, 1};
  Values bias{0, 0, 0};
};

// A part of the output that is overwritten with `values` or, without them, with standard normal
// noise. Noise is only for floating-point types.
struct Erasure {
  Rect rect;
  std::optional<Values> values;
  uint64_t noise_seed;
  const float* quantiles = nullptr;  // If given, the noise is picked from normal_quantiles().
};

// Takes rows that are interleaved if the format is channels-last, and otherwise hold one channel
// after another, `plane_pitch()` bytes apart.
class Output {
 public:
  Output(const Format& format, Size size, int channels, void* destination);

  bool planar() const { return planes_ > 1; }
  size_t plane_pitch() const { return round_up(values_per_row_, kTile); }
  // The bytes of a row that are in use.
  size_t row_bytes() const { return plane_pitch() * planes_; }

  void write(const uint8_t* rows, ptrdiff_t stride, int first_row, int row_count) const;
  // Takes unrounded levels, kLanes for each pixel of the row. The format must be floating-point.
  void write_floats(const float* levels, int row) const;
  void erase(const Erasure& erasure) const;

  static constexpr size_t kLanes = 4;  // A pixel's channels, and what follows them.

 private:
  // The distances between values in the destination.
  size_t pixel_step() const { return channels_ / planes_; }
  size_t channel_step() const { return planar() ? values_per_row_ * height_ : 1; }

  Dtype dtype_;
  int height_;
  int channels_;
  int planes_;
  size_t values_per_row_;
  std::array<Affine, 3> affine_;  // By plane.
  uint8_t* destination_;
};

}  // namespace pyshard::image
