#include "image/jpeg/planes.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "image/kernels/vectorize.h"

namespace pyshard::image::jpeg {
namespace {

constexpr size_t kMargin = 64;  // Bytes on either side of a plane's row.

// Doubles a row with libjpeg's triangle filter.
void smooth(const uint8_t* __restrict near, const uint8_t* __restrict far, size_t count,
            uint16_t left_bias, uint16_t right_bias, uint16_t* __restrict pairs) {
  for (size_t i = 0; i < count; ++i) {
    const auto left = static_cast<uint16_t>(3 * near[i] + far[i] + left_bias);
    const auto own = static_cast<uint16_t>(9 * near[i + 1] + 3 * far[i + 1]);
    const auto right = static_cast<uint16_t>(3 * near[i + 2] + far[i + 2] + right_bias);
    pairs[i] = static_cast<uint16_t>(static_cast<uint16_t>(own + left) >> 4 |
                                     (static_cast<uint16_t>(own + right) & 0xff0) << 4);
  }
}

}  // namespace

void Planes::assign(const Frame& frame, Rect region, int reduction, const Kernels& kernels) {
  frame_ = &frame;
  kernels_ = &kernels;
  region_ = region;
  const int side = kBlockSide / reduction;
  // As libjpeg does, reduce 4:2:0 chroma by less, rather than upsample it.
  const bool larger_chroma = frame.luma.height == 2 && reduction > 1;
  upsampling_ = larger_chroma ? Size{1, 1} : frame.luma;
  for (int c = 0; c < frame.component_count; ++c) {
    Plane& plane = planes_[c];
    const Size shrinkage = c == 0 ? Size{1, 1} : upsampling_;
    plane.size = {divide_up(frame.size.height, reduction * shrinkage.height),
                  divide_up(frame.size.width, reduction * shrinkage.width)};
    plane.side = c > 0 && larger_chroma ? 2 * side : side;
    plane.mcu = {side * frame.luma.height / shrinkage.height,
                 side * frame.luma.width / shrinkage.width};
    for (int i = 0; i < kBlockValues; ++i) {
      plane.quantisation[kPlaceOfValue[i]] = unsigned_data(frame.components[c].quantisation)[i];
    }
  }
  smoothed_ = upsampling_.width == 2 && side > 1 && planes_[1].size.width > 2;

  const Plane& luma = planes_[0];
  const int reach = smoothed_ ? 1 : 0;
  mcus_.top = first_row_for(region.top);
  mcus_.height = last_row_for(region.bottom() - 1) + 1 - mcus_.top;
  mcus_.left = std::max(region.left - reach, 0) / luma.mcu.width;
  mcus_.width =
      divide_up(std::min(region.right() + reach, luma.size.width), luma.mcu.width) - mcus_.left;
  for (int c = 0; c < frame.component_count; ++c) {
    Plane& plane = planes_[c];
    plane.stride = static_cast<ptrdiff_t>(
        round_up(size_t{1} * mcus_.width * plane.mcu.width + kMargin, 64) | 64);
    plane.origin =
        plane.buffer.reserve(kMargin + plane.stride * kKeptRows * plane.mcu.height) + kMargin;
  }
}

int Planes::first_row_for(int y) const {
  const int reach = smoothed_ && upsampling_.height == 2 ? 1 : 0;
  return std::max(y - reach, 0) / planes_[0].mcu.height;
}

int Planes::last_row_for(int y) const {
  const int reach = smoothed_ && upsampling_.height == 2 ? 1 : 0;
  return std::min(y + reach, planes_[0].size.height - 1) / planes_[0].mcu.height;
}

bool Planes::add(int row, int first_column, int count, const int16_t* values) {
  const size_t mcu_values = size_t{1} * frame_->blocks() * kBlockValues;
  const int column = std::max(first_column, mcus_.left);
  const int end_column = first_column + count;
  if (column >= end_column) return true;
  values += (column - first_column) * mcu_values;
  for (int block = 0; block < frame_->blocks(); ++block, values += kBlockValues) {
    const int component = frame_->component_of(block);
    const Plane& plane = planes_[component];
    const int y = component == 0 ? block / frame_->luma.width * plane.side : 0;
    const int x = component == 0 ? block % frame_->luma.width * plane.side : 0;
    uint8_t* out = plane.row(row * plane.mcu.height + y) + x +
                   ptrdiff_t{column - mcus_.left} * plane.mcu.width;
    if (!transform({values, mcu_values, static_cast<size_t>(end_column - column),
                    plane.quantisation.data(), plane.side, out,
                    static_cast<size_t>(plane.mcu.width), plane.stride})) {
      return false;
    }
  }
  if (smoothed_) extend_edges(row, column, end_column);
  return true;
}

bool Planes::transform(const BlockRow& blocks) const {
  if (blocks.side > 1) return kernels_->inverse_dct(blocks);
  for (size_t i = 0; i < blocks.count; ++i) {
    const int dc = blocks.values[i * blocks.value_step] * blocks.quantisation[0];
    if (std::abs(dc) > kLargestColumn) return false;
    blocks.out[i * blocks.out_step] =
        static_cast<uint8_t>(std::clamp(((dc + 4) >> 3) + 128, 0, 255));
  }
  return true;
}

// Smoothing takes the pixels at the image's edges for their own neighbours.
void Planes::extend_edges(int row, int first_column, int end_column) const {
  for (const Plane& plane : std::span(planes_).subspan(1)) {
    const int right = plane.size.width - mcus_.left * plane.mcu.width;
    for (int y = 0; y < plane.mcu.height; ++y) {
      uint8_t* pixels = plane.row(row * plane.mcu.height + y);
      if (first_column == 0) pixels[-1] = pixels[0];
      if (end_column == frame_->mcus.width) pixels[right] = pixels[right - 1];
    }
  }
}

ChromaRows Planes::chroma_rows(int y) const {
  const int left = region_.left - mcus_.left * planes_[0].mcu.width;
  const bool tall = upsampling_.height == 2;
  const int near = y / upsampling_.height;
  const int far =
      tall ? std::clamp(near + (y % 2 == 0 ? -1 : 1), 0, planes_[1].size.height - 1) : near;
  const auto rows = [&](int row) {
    return std::array<const uint8_t*, 2>{planes_[1].row(row) + left / 2 - 1,
                                         planes_[2].row(row) + left / 2 - 1};
  };
  // The two biases alternate, so that rounding has no drift.
  return {rows(near), rows(far), tall ? std::array<int16_t, 2>{8, 7} : std::array<int16_t, 2>{4, 8},
          left % 2 == 1};
}

const uint8_t* Planes::doubled(const ChromaRows& rows, size_t c) {
  const size_t count = round_up(region_.width / 2 + 1, 32);
  auto* pairs = reinterpret_cast<uint16_t*>(upsampled_[c].reserve(2 * count));
  const uint8_t* near = rows.near[c];
  if (smoothed_) {
    vectorized([=] { smooth(near, rows.far[c], count, rows.biases[0], rows.biases[1], pairs); });
  } else {
    for (size_t i = 0; i < count; ++i) pairs[i] = static_cast<uint16_t>(near[i + 1] * 0x101);
  }
  return reinterpret_cast<const uint8_t*>(pairs) + (rows.starts_right ? 1 : 0);
}

void Planes::write_row(int y, int channels, uint8_t* out) {
  const int left = region_.left - mcus_.left * planes_[0].mcu.width;
  const uint8_t* luma = planes_[0].row(y) + left;
  const size_t width = region_.width;
  if (frame_->component_count == 3 && upsampling_.width == 1) {
    kernels_->ycbcr_to_rgb(luma, planes_[1].row(y) + left, planes_[2].row(y) + left, width, out);
  } else if (smoothed_ && kernels_->smooth_to_rgb != nullptr) {
    kernels_->smooth_to_rgb(luma, chroma_rows(y), width, out);
  } else if (frame_->component_count == 3) {
    const ChromaRows rows = chroma_rows(y);
    kernels_->ycbcr_to_rgb(luma, doubled(rows, 0), doubled(rows, 1), width, out);
  } else if (channels == 1) {
    std::memcpy(out, luma, width);
  } else {
    vectorized([=] {
      for (size_t x = 0; x < width; ++x) out[3 * x] = out[3 * x + 1] = out[3 * x + 2] = luma[x];
    });
  }
}

void Planes::write_row(int y, RgbRow out) {
  if (out.pitch == 0) return write_row(y, 3, out.red);
  const PlanarKernels& planar = *kernels_->planar;
  const int left = region_.left - mcus_.left * planes_[0].mcu.width;
  const uint8_t* luma = planes_[0].row(y) + left;
  const size_t width = region_.width;
  if (frame_->component_count == 1) {
    for (int c = 0; c < 3; ++c) std::memcpy(out.channel(c), luma, width);
  } else if (upsampling_.width == 1) {
    planar.ycbcr_to_planes(luma, planes_[1].row(y) + left, planes_[2].row(y) + left, width, out);
  } else if (smoothed_) {
    planar.smooth_to_planes(luma, chroma_rows(y), width, out);
  } else {
    const ChromaRows rows = chroma_rows(y);
    planar.ycbcr_to_planes(luma, doubled(rows, 0), doubled(rows, 1), width, out);
  }
}

}  // namespace pyshard::image::jpeg
