// Resizes an RGB image while it is being decoded. Each strip of rows goes through both passes and
// to the output while it is in the cache, and no buffer holds the whole image.
#pragma once

#include "image/kernels/kernels.h"
#include "image/ops/output.h"

namespace pyshard::image {

// An odd number of cache lines, so that the rows of a strip do not compete for one cache set.
constexpr ptrdiff_t stride_for(size_t bytes) {
  return static_cast<ptrdiff_t>(round_up(bytes, 64) | 64);
}

// It makes the horizontal pass first. One thread reuses it from image to image.
class StripResampler final : public RowSink {
 public:
  explicit StripResampler(const Kernels& kernels) : kernels_(&kernels) {}

  // False if the kernels can't do it. The arguments are borrowed until `finish`.
  bool start(const Filter& vertical, const Filter& horizontal, const Output& output);
  RgbRow next_row() override;
  // After the last row.
  void finish() { resize_strip(); }
  void trim();

 private:
  // The kernels for interleaved rows prepare their weights for each strip, so theirs are taller.
  int strip_height() const { return has_planes_ ? kStrip : 2 * kStrip; }
  void resize_strip();
  void resize_width(uint8_t* out) const;
  void write_row(Filter::Taps taps, int y);
  uint8_t* kept_row(int y) const { return between_.data() + (y - first_kept_) * stride_; }

  const Kernels* kernels_;
  const Filter* vertical_ = nullptr;
  const Filter* horizontal_ = nullptr;
  const Output* output_ = nullptr;
  bool has_planes_ = false;  // Whether the input's rows keep their channels apart.
  RowFilter row_filter_;
  ptrdiff_t pitch_ = 0;   // The bytes of one channel in a row of the output's width.
  ptrdiff_t stride_ = 0;  // The bytes from one row of `between_` to the next.
  Pixels strip_;          // The rows that wait. Each further plane starts kStrip rows lower.
  int first_kept_ = 0;    // `between_` has the rows of the input from this one up to `resized_`.
  int resized_ = 0;
  int written_ = 0;  // Rows of the output.
  Buffer strip_memory_;
  Buffer between_;
  Buffer finished_;
  Buffer interleaved_;
};

}  // namespace pyshard::image
