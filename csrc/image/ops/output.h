// The last pass: rows of 8-bit pixels become the values of a tensor, in its own memory.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "image/core/pixels.h"
#include "image/kernels/kernels.h"

namespace pyshard::image {

using Values = std::array<float, 3>;  // By channel.

struct Format {
  Dtype dtype = Dtype::kUint8;
  bool channels_last = false;
  // For floating-point types: value = level * scale + bias, by channel.
  Values scale{1, 1, 1};
  Values bias{0, 0, 0};
  // Channels-last uint8 RGB gets a fourth byte of 255, as in Pillow's memory.
  bool padded = false;

  int stored_channels(int channels) const {
    return padded && channels == 3 && channels_last && dtype == Dtype::kUint8 ? 4 : channels;
  }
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
  void erase(const Erasure& erasure) const;

 private:
  size_t stored_per_row() const { return values_per_row_ * stored_channels_ / channels_; }

  Dtype dtype_;
  int height_;
  int channels_;
  int stored_channels_;
  int planes_;
  size_t values_per_row_;
  std::array<Affine, 3> affine_;  // By plane.
  uint8_t* destination_;
};

}  // namespace pyshard::image
