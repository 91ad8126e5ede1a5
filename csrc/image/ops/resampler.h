#pragma once

#include "base/bytes.h"
#include "image/core/pixels.h"
#include "image/ops/filter.h"
#include "image/ops/output.h"
#include "image/ops/strip_resampler.h"

namespace pyshard::image {

struct Resampling {
  Axis vertical;
  Axis horizontal;
  Interpolation interpolation = Interpolation::kNearest;
  ResizeRule rule = ResizeRule::kHorizontalFirst;
  bool flip = false;       // Left to right, after the resize.
  bool turn_over = false;  // Top to bottom, likewise.

  static Resampling identity(Size size) {
    return {Axis::identity(size.height), Axis::identity(size.width)};
  }
  Size size() const { return {vertical.count, horizontal.count}; }
};

// Resizes, flips and writes an image. One thread reuses it from image to image.
class Resampler {
 public:
  // Returns the part of the input that `run` needs.
  Rect prepare(const Resampling& resampling);
  // If this is true, `run` needs an output of a floating-point type.
  bool gives_floats(const Pixels& part) const {
    return part.holds_floats() || rule_ == ResizeRule::kFloatTensor;
  }
  void run(const Pixels& part, const Output& output);
  // In place of `run`, for RGB: what takes the part's rows one by one, and must then be finished.
  // Null unless it suits this resize.
  StripResampler* start_strips(const Output& output);
  void trim();

 private:
  template <typename Level>
  void run_in_floats(const Pixels& part, const Output& output, uint8_t* finished) const;
  // It may write up to a multiple of kStrip rows.
  void resize_width(const Pixels& rows, const Output& output, uint8_t* out, ptrdiff_t out_stride);
  // Takes up to kStrip rows, and writes kStrip.
  void resize_strip(const Pixels& strip, const Output& output, uint8_t* out, ptrdiff_t out_stride);
  void resize_height(const uint8_t* in, ptrdiff_t in_stride, size_t bytes, int first_row,
                     int row_count, uint8_t* out, ptrdiff_t out_stride) const;

  Filter vertical_;
  Filter horizontal_;
  bool vertical_first_ = false;
  bool copies_ = false;  // It only crops, and perhaps turns over.
  ResizeRule rule_ = ResizeRule::kHorizontalFirst;
  StripResampler strips_{kernels()};
  Buffer columns_;
  Buffer resized_columns_;
  Buffer between_;
  Buffer finished_;
};

}  // namespace pyshard::image
