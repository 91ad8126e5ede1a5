#include "image/ops/strip_resampler.h"

#include <algorithm>
#include <cstring>

namespace pyshard::image {

static_assert(kStrip % PlanarKernels::kRowsTogether == 0);

bool StripResampler::start(const Filter& vertical, const Filter& horizontal, const Output& output) {
  const auto across = kernels_->convolve_across;
  has_planes_ = kernels_->planar != nullptr;
  // Given no rows, a kernel only says whether it can apply the filter.
  const Pixels no_rows{nullptr, {0, horizontal.in_count}, 3, 0};
  if (has_planes_ ? !row_filter_.assign(horizontal)
                  : across == nullptr || !across(no_rows, horizontal, nullptr, 0, 0)) {
    return false;
  }
  vertical_ = &vertical;
  horizontal_ = &horizontal;
  output_ = &output;
  first_kept_ = resized_ = written_ = 0;

  const int channels = has_planes_ ? 1 : 3;
  const ptrdiff_t stride = stride_for(round_up(horizontal.in_count, 64) * channels);
  strip_ = {strip_memory_.reserve(stride * strip_height() * 3 / channels),
            {0, horizontal.in_count},
            channels,
            stride};
  pitch_ = static_cast<ptrdiff_t>(round_up(horizontal.outputs.size(), kTile));
  stride_ = stride_for(3 * pitch_ + ptrdiff_t{2} * kTile);
  between_.reserve((vertical.pitch + strip_height()) * stride_);
  finished_.reserve(stride_);
  interleaved_.reserve(stride_);
  return true;
}

RgbRow StripResampler::next_row() {
  if (strip_.size.height == strip_height()) resize_strip();
  return {strip_.row(strip_.size.height++), has_planes_ ? kStrip * strip_.stride : 0};
}

void StripResampler::resize_width(uint8_t* out) const {
  if (!has_planes_) {
    kernels_->convolve_across(strip_, *horizontal_, out, stride_, output_->planar() ? pitch_ : 0);
    return;
  }
  for (int c = 0; c < 3; ++c) {
    const Pixels channel = strip_.crop({c * kStrip, 0, strip_.size.height, strip_.size.width});
    kernels_->planar->convolve_rows(channel, row_filter_, out + c * pitch_, stride_);
  }
}

// Writes each row of the output that has all its taps, and keeps the rows that the next one reads.
void StripResampler::resize_strip() {
  resize_width(kept_row(resized_));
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
  if (has_planes_ && !output_->planar()) {
    kernels_->planar->interleave({row, pitch_}, horizontal_->outputs.size(), interleaved_.data());
    row = interleaved_.data();
  }
  output_->write(row, 0, y, 1);
}

void StripResampler::trim() {
  row_filter_.trim();
  for (Buffer* buffer : {&strip_memory_, &between_, &finished_, &interleaved_}) buffer->trim();
}

}  // namespace pyshard::image
