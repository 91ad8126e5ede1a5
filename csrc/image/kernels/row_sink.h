// Rows of RGB on their way from a decoder to a resize.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pyshard::image {

// One row as three planes. Each has room for the row's width rounded up to 64 pixels.
struct RgbRow {
  uint8_t* red;
  ptrdiff_t pitch;  // From one channel's plane to the next, or 0 if the channels are interleaved.

  uint8_t* channel(ptrdiff_t c) const { return red + c * pitch; }
};

// Takes an image row by row from the top, so that nobody has to hold all of it.
class RowSink {
 public:
  virtual ~RowSink() = default;

  // Where to write the next row. The one before must be complete.
  virtual RgbRow next_row() = 0;
};

}  // namespace pyshard::image
