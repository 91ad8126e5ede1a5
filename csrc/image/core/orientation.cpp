#include "image/core/orientation.h"

#include <algorithm>

namespace pyshard::image {

Rect Orientation::stored(Rect part, Size size) const {
  if (rows_reversed_) part.top = size.height - part.bottom();
  if (columns_reversed_) part.left = size.width - part.right();
  return transposed_ ? Rect{part.left, part.top, part.width, part.height} : part;
}

Pixels Orientation::show(const Pixels& stored, Buffer& buffer) const {
  const Pixels out = Pixels::allocate(buffer, shown(stored.size), stored.channels);
  const ptrdiff_t step =
      (transposed_ ? stored.stride : stored.channels) * (columns_reversed_ ? -1 : 1);
  constexpr int kBand = 64;  // Columns at a time, so that a transposed read stays in cache.
  for (int left = 0; left < out.size.width; left += kBand) {
    const int width = std::min(kBand, out.size.width - left);
    for (int y = 0; y < out.size.height; ++y) {
      const Rect start = this->stored({y, left, 1, 1}, out.size);
      const uint8_t* from = stored.at(start.top, start.left);
      uint8_t* to = out.at(y, left);
      for (int x = 0; x < width; ++x) {
        for (int c = 0; c < out.channels; ++c) *to++ = from[x * step + c];
      }
    }
  }
  return out;
}

}  // namespace pyshard::image
