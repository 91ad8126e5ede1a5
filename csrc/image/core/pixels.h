#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "base/bytes.h"

namespace pyshard::image {

struct Size {
  int height = 0;
  int width = 0;

  int64_t area() const { return int64_t{height} * width; }
  bool covers(Size other) const { return height >= other.height && width >= other.width; }
  bool operator==(const Size&) const = default;
};

struct Rect {
  int top = 0;
  int left = 0;
  int height = 0;
  int width = 0;

  static Rect all_of(Size size) { return {0, 0, size.height, size.width}; }
  Size size() const { return {height, width}; }
  int bottom() const { return top + height; }
  int right() const { return left + width; }

  // The smallest rectangle that holds both.
  Rect joined(Rect other) const {
    const int y = std::min(top, other.top);
    const int x = std::min(left, other.left);
    return {y, x, std::max(bottom(), other.bottom()) - y, std::max(right(), other.right()) - x};
  }
};

// 8-bit pixels with interleaved channels. They lie in a Buffer, so kernels may read past a row.
// Only the steps that are valid on a float tensor may instead get a float for each level, on the
// same scale of 0 to 255. `channels` then counts the bytes of a pixel, so it is 4 or 12.
struct Pixels {
  uint8_t* data = nullptr;
  Size size;
  int channels = 0;
  ptrdiff_t stride = 0;

  static Pixels allocate(Buffer& buffer, Size size, int channels) {
    const ptrdiff_t stride = ptrdiff_t{size.width} * channels;
    return {buffer.reserve(stride * size.height), size, channels, stride};
  }

  static constexpr int kFloatBytes = sizeof(float);

  bool holds_floats() const { return channels % kFloatBytes == 0; }
  int levels_per_pixel() const { return holds_floats() ? channels / kFloatBytes : channels; }
  size_t row_bytes() const { return size_t{1} * size.width * channels; }
  uint8_t* row(int y) const { return data + y * stride; }
  uint8_t* at(int y, int x) const { return row(y) + ptrdiff_t{x} * channels; }
  Pixels crop(Rect rect) const { return {at(rect.top, rect.left), rect.size(), channels, stride}; }
};

}  // namespace pyshard::image
