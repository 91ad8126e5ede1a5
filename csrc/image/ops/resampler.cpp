#include "image/ops/resampler.h"

#include <algorithm>

namespace pyshard::image {
namespace {

bool vertical_first(const Resampling& resampling) {
  const Axis& y = resampling.vertical;
  const Axis& x = resampling.horizontal;
  const int64_t height_lost = int64_t{y.in_size} - y.out_size;
  if (height_lost <= 0) return false;
  if (resampling.pass_order == PassOrder::kByAspect) return y.in_size > int64_t{100} * x.in_size;
  return resampling.pass_order == PassOrder::kByShrinkage &&
         height_lost > 2 * (int64_t{x.in_size} - x.out_size);
}

// An odd number of cache lines, so that the rows of a strip do not compete for one cache set.
ptrdiff_t stride_for(size_t bytes) { return static_cast<ptrdiff_t>(round_up(bytes, 64) | 64); }

}  // namespace

Rect Resampler::prepare(const Resampling& resampling) {
  vertical_.compute(resampling.vertical, resampling.interpolation);
  horizontal_.compute(resampling.horizontal, resampling.interpolation);
  if (resampling.flip) std::ranges::reverse(horizontal_.outputs);
  if (resampling.turn_over) std::ranges::reverse(vertical_.outputs);
  vertical_first_ = vertical_first(resampling);
  return {vertical_.in_first, horizontal_.in_first, vertical_.in_count, horizontal_.in_count};
}

void Resampler::run(const Pixels& part, const Output& output) {
  const auto height = static_cast<int>(vertical_.outputs.size());
  const ptrdiff_t stride = stride_for(output.row_bytes());
  uint8_t* finished = finished_.reserve(stride * kStrip);

  if (vertical_first_) {
    Pixels strip = part;
    strip.stride = stride_for(part.row_bytes());
    strip.data = between_.reserve(strip.stride * kStrip);
    for (int y = 0; y < height; y += kStrip) {
      strip.size.height = std::min(kStrip, height - y);
      resize_height(part.data, part.stride, part.row_bytes(), y, strip.size.height, strip.data,
                    strip.stride);
      resize_strip(strip, output, finished, stride);
      output.write(finished, stride, y, strip.size.height);
    }
    return;
  }

  uint8_t* between = between_.reserve(stride * round_up(part.size.height, kStrip));
  for (int y = 0; y < part.size.height; y += kStrip) {
    const int rows = std::min(kStrip, part.size.height - y);
    resize_strip(part.crop({y, 0, rows, part.size.width}), output, between + y * stride, stride);
  }
  for (int y = 0; y < height; y += kStrip) {
    const int rows = std::min(kStrip, height - y);
    resize_height(between, stride, output.row_bytes(), y, rows, finished, stride);
    output.write(finished, stride, y, rows);
  }
}

void Resampler::resize_height(const uint8_t* in, ptrdiff_t in_stride, size_t bytes, int first_row,
                              int row_count, uint8_t* out, ptrdiff_t out_stride) const {
  const auto outputs = std::span(vertical_.outputs).subspan(first_row, row_count);
  kernels().convolve(in, in_stride, vertical_, outputs, bytes, out, out_stride);
}

void Resampler::resize_strip(const Pixels& strip, const Output& output, uint8_t* out,
                             ptrdiff_t out_stride) {
  const Kernels& kernel = kernels();
  const size_t width = horizontal_.outputs.size();
  const ptrdiff_t pixel_bytes = ptrdiff_t{strip.channels} * kStrip;  // One column of pixels.

  std::array<const uint8_t*, kStrip> rows;
  for (int y = 0; y < kStrip; ++y) rows[y] = strip.row(std::min(y, strip.size.height - 1));
  uint8_t* columns = columns_.reserve(round_up(strip.row_bytes(), kTile) * kStrip);
  kernel.to_columns(rows, strip.row_bytes(), columns);

  uint8_t* resized = resized_columns_.reserve(round_up(width, kTile) * pixel_bytes);
  kernel.convolve(columns, pixel_bytes, horizontal_, horizontal_.outputs, pixel_bytes, resized,
                  pixel_bytes);

  if (!output.planar()) {
    return kernel.to_rows(resized, kStrip, width * strip.channels, out, out_stride);
  }
  for (ptrdiff_t channel = 0; channel < strip.channels; ++channel) {
    kernel.to_rows(resized + channel * kStrip, pixel_bytes, width,
                   out + channel * output.plane_pitch(), out_stride);
  }
}

void Resampler::trim() {
  for (Buffer* buffer : {&columns_, &resized_columns_, &between_, &finished_}) buffer->trim();
}

}  // namespace pyshard::image
