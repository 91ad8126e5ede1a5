// Reverses the filters of a PNG's rows.
#pragma once

#include "image/core/pixels.h"

namespace pyshard::image {

enum PngFilter : uint8_t { kNone, kLeft, kAbove, kAverage, kPaeth };

constexpr int kUnfilterRows = 4;
constexpr int kUnfilterPadding = 32;

// Each row of `filtered` starts with a valid filter, and may be read kUnfilterPadding bytes past
// its end. `out` has up to four channels and kUnfilterPadding spare bytes after each row. The row
// above it must be set, and kUnfilterRows rows below it may be overwritten. The two may overlap if
// each filtered row lies at least kUnfilterRows rows of `out` after its result.
void unfilter(const uint8_t* filtered, ptrdiff_t filtered_stride, const Pixels& out);

}  // namespace pyshard::image
