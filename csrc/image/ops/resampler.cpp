#include "image/ops/resampler.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "image/kernels/layout.h"
#include "image/kernels/vectorize.h"

namespace pyshard::image {
namespace {

bool vertical_first(const Resampling& resampling) {
  const Axis& y = resampling.vertical;
  const Axis& x = resampling.horizontal;
  const int64_t height_lost = int64_t{y.in_size} - y.out_size;
  if (height_lost <= 0) return false;
  if (resampling.rule == ResizeRule::kByAspect) return y.in_size > int64_t{100} * x.in_size;
  return resampling.rule == ResizeRule::kByShrinkage &&
         height_lost > 2 * (int64_t{x.in_size} - x.out_size);
}

}  // namespace

Rect Resampler::prepare(const Resampling& resampling) {
  vertical_.compute(resampling.vertical, resampling.interpolation, resampling.rule);
  horizontal_.compute(resampling.horizontal, resampling.interpolation, resampling.rule);
  if (resampling.flip) std::ranges::reverse(horizontal_.outputs);
  if (resampling.turn_over) std::ranges::reverse(vertical_.outputs);
  vertical_first_ = vertical_first(resampling);
  copies_ =
      resampling.vertical.only_crops() && resampling.horizontal.only_crops() && !resampling.flip;
  rule_ = resampling.rule;
  return {vertical_.in_first, horizontal_.in_first, vertical_.in_count, horizontal_.in_count};
}

void Resampler::run(const Pixels& part, const Output& output) {
  const auto height = static_cast<int>(vertical_.outputs.size());
  const ptrdiff_t stride = stride_for(output.row_bytes() + size_t{2} * kTile);
  uint8_t* finished = finished_.reserve(stride * kStrip);

  if (part.holds_floats()) return run_in_floats<float>(part, output, finished);
  if (copies_) {
    for (int y = 0; y < height; ++y) {
      const uint8_t* row = part.row(vertical_.outputs[y].first);
      if (output.planar()) to_planes(row, part.size.width, finished, output.plane_pitch());
      output.write(output.planar() ? finished : row, 0, y, 1);
    }
    return;
  }
  if (rule_ >= ResizeRule::kTorchFloats) return run_in_floats<uint8_t>(part, output, finished);
  if (vertical_first_) {
    Pixels strip = part;
    strip.stride = stride_for(part.row_bytes());
    strip.data = between_.reserve(strip.stride * kStrip);
    for (int y = 0; y < height; y += kStrip) {
      strip.size.height = std::min(kStrip, height - y);
      resize_height(part.data, part.stride, part.row_bytes(), y, strip.size.height, strip.data,
                    strip.stride);
      resize_width(strip, output, finished, stride);
      output.write(finished, stride, y, strip.size.height);
    }
    return;
  }

  uint8_t* between = between_.reserve(stride * round_up(part.size.height, kStrip));
  resize_width(part, output, between, stride);
  // Row by row, so that the next one is worked out while the last one is on its way to memory.
  for (int y = 0; y < height; ++y) {
    resize_height(between, stride, output.row_bytes(), y, 1, finished, stride);
    output.write(finished, stride, y, 1);
  }
}

StripResampler* Resampler::start_strips(const Output& output) {
  if (copies_ || vertical_first_ || rule_ >= ResizeRule::kTorchFloats) return nullptr;
  return strips_.start(vertical_, horizontal_, output) ? &strips_ : nullptr;
}

template <typename Level>
void Resampler::run_in_floats(const Pixels& part, const Output& output, uint8_t* finished) const {
  const auto floats = [](const Filter& filter) {
    std::vector<float> weights(filter.weights.size());
    for (size_t i = 0; i < weights.size(); ++i) {
      weights[i] = static_cast<float>(filter.weights[i]) / (1 << kWeightBits);
    }
    return weights;
  };
  const std::vector<float> down = floats(vertical_);
  const std::vector<float> across = floats(horizontal_);
  constexpr size_t kLanes = Output::kLanes;
  using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));
  const size_t count = part.row_bytes() / sizeof(Level);
  const size_t channels = part.levels_per_pixel();
  const size_t pixel_step = output.planar() ? 1 : channels;
  const size_t channel_step = output.planar() ? output.plane_pitch() : 1;
  std::vector<float> line(count + kLanes);
  std::vector<float> sums(horizontal_.outputs.size() * kLanes);
  std::vector<uint8_t> levels(sums.size());

  vectorized([&] {
    for (int y = 0; y < std::ssize(vertical_.outputs); ++y) {
      const Filter::Taps rows = vertical_.outputs[y];
      std::ranges::fill(line, 0);
      for (int k = 0; k < rows.count; ++k) {
        const auto* in = reinterpret_cast<const Level*>(part.row(rows.first + k));
        const float weight = down[rows.weights + k];
        float* __restrict to = line.data();
        for (size_t i = 0; i < count; ++i) to[i] += weight * static_cast<float>(in[i]);
      }
      for (size_t x = 0; x < horizontal_.outputs.size(); ++x) {
        const Filter::Taps taps = horizontal_.outputs[x];
        Lanes sum{};
        for (int k = 0; k < taps.count; ++k) {
          sum += across[taps.weights + k] * load<Lanes>(&line[(taps.first + k) * channels]);
        }
        std::memcpy(&sums[x * kLanes], &sum, sizeof sum);
      }
      if (gives_floats(part)) {
        output.write_floats(sums.data(), y);
        continue;
      }
      std::ranges::transform(sums, levels.begin(), [](float sum) {
        return static_cast<uint8_t>(std::clamp(static_cast<int>(std::nearbyint(sum)), 0, 255));
      });
      for (size_t c = 0; c < channels; ++c) {
        const uint8_t* from = levels.data() + c;
        uint8_t* __restrict to = finished + c * channel_step;
        for (size_t x = 0; x < levels.size() / kLanes; ++x) to[x * pixel_step] = from[x * kLanes];
      }
      output.write(finished, 0, y, 1);
    }
  });
}

void Resampler::resize_height(const uint8_t* in, ptrdiff_t in_stride, size_t bytes, int first_row,
                              int row_count, uint8_t* out, ptrdiff_t out_stride) const {
  const auto outputs = std::span(vertical_.outputs).subspan(first_row, row_count);
  kernels().convolve(in, in_stride, vertical_, outputs, bytes, out, out_stride);
}

void Resampler::resize_width(const Pixels& rows, const Output& output, uint8_t* out,
                             ptrdiff_t out_stride) {
  const auto across = kernels().convolve_across;
  const size_t pitch = output.planar() ? output.plane_pitch() : 0;
  if (across != nullptr && across(rows, horizontal_, out, out_stride, pitch)) return;
  for (int y = 0; y < rows.size.height; y += kStrip) {
    const Rect strip{y, 0, std::min(kStrip, rows.size.height - y), rows.size.width};
    resize_strip(rows.crop(strip), output, out + y * out_stride, out_stride);
  }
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
  strips_.trim();
  for (Buffer* buffer : {&columns_, &resized_columns_, &between_, &finished_}) buffer->trim();
}

}  // namespace pyshard::image
