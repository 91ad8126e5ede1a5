// RGB rows that keep their channels apart, on their way from a decoder to a resize.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pyshard::image {

// Each channel has room for the row's width rounded up to 32.
struct PlanarRow {
  uint8_t* red;
  ptrdiff_t pitch;  // From one channel to the next.

  uint8_t* channel(ptrdiff_t c) const { return red + c * pitch; }
};

// Takes an image row by row from the top, so that nobody has to hold all of it.
class PlanarSink {
 public:
  virtual ~PlanarSink() = default;

  // Where to write the next row. The one before must be complete.
  virtual PlanarRow next_row() = 0;
};

}  // namespace pyshard::image
