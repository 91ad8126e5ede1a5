#include "image/ops/strip_resampler.h"

#include <algorithm>
#include <cstring>

namespace pyshard::image {

static_assert(kStrip % PlanarKernels::kRowsTogether == 0);

bool StripResampler::start(const Filter& vertical, const Filter& horizontal, const Output& output) {
  if (kernels_->planar == nullptr || !horizontal_.assign(horizontal)) return false;
  vertical_ = &vertical;
  output_ = &output;
  width_ = static_cast<int>(horizontal.outputs.size());
  pitch_ = static_cast<ptrdiff_t>(output.planar() ? output.plane_pitch() : round_up(width_, kTile));
  first_kept_ = resized_ = written_ = 0;

  const ptrdiff_t stride = stride_for(horizontal.in_count);
  strip_ = {strip_memory_.reserve(stride * 3 * kStrip), {0, horizontal.in_count}, 1, stride};
  stride_ = stride_for(3 * pitch_);
  between_.reserve((vertical.pitch + kStrip) * stride_);
  finished_.reserve(3 * pitch_);
  if (!output.planar()) interleaved_.reserve(3 * pitch_);
  return true;
}

PlanarRow StripResampler::next_row() {
  if (strip_.size.height == kStrip) resize_strip();
  return {strip_.row(strip_.size.height++), kStrip * strip_.stride};
}

// Writes each row of the output that has all its taps, and keeps the rows that the next one reads.
void StripResampler::resize_strip() {
  for (int c = 0; c < 3; ++c) {
    const Pixels channel = strip_.crop({c * kStrip, 0, strip_.size.height, strip_.size.width});
    kernels_->planar->convolve_rows(channel, horizontal_, kept_row(resized_) + c * pitch_, stride_);
  }
  resized_ += strip_.size.height;
  strip_.size.height = 0;

  const std::vector<Filter::Taps>& outputs = vertical_->outputs;
  const auto height = static_cast<int>(outputs.size());
  const bool turned_over = outputs.front().first > outputs.back().first;
  for (; written_ < height; ++written_) {
    const int y = turned_over ? height - 1 - written_ : written_;
    const Filter::Taps taps = outputs[y];
    if (taps.first + taps.count <= resized_) {
      write_row(taps, y);
      continue;
    }
    if (const int needed = std::min(taps.first, resized_); needed > first_kept_) {
      std::memmove(between_.data(), kept_row(needed), kept_row(resized_) - kept_row(needed));
      first_kept_ = needed;
    }
    return;
  }
  first_kept_ = resized_;
}

void StripResampler::write_row(Filter::Taps taps, int y) {
  taps.first -= first_kept_;
  uint8_t* row = finished_.data();
  kernels_->convolve(between_.data(), stride_, *vertical_, {&taps, 1}, 3 * pitch_, row, 0);
  if (!output_->planar()) {
    kernels_->planar->interleave({row, pitch_}, width_, interleaved_.data());
    row = interleaved_.data();
  }
  output_->write(row, 0, y, 1);
}

void StripResampler::trim() {
  horizontal_.trim();
  for (Buffer* buffer : {&strip_memory_, &between_, &finished_, &interleaved_}) buffer->trim();
}

}  // namespace pyshard::image
