// Vectorised loops over an image that is changed in place.
#pragma once

#include "image/core/pixels.h"
#include "image/kernels/vectorize.h"

namespace pyshard::image {

// Calls `change(row, bytes)` for each row.
template <typename Change>
void for_rows(const Pixels& pixels, Change change) {
  vectorized([&] {
    const Change own = change;  // A copy that stores to the row cannot alias.
    for (int y = 0; y < pixels.size.height; ++y) own(pixels.row(y), pixels.row_bytes());
  });
}

template <typename Map>
void map_levels(const Pixels& pixels, Map map) {
  for_rows(pixels, [map](uint8_t* row, size_t bytes) {
    for (size_t i = 0; i < bytes; ++i) row[i] = map(row[i]);
  });
}

}  // namespace pyshard::image
