// The fast way to a PNG's rows: libdeflate inflates all of them at once, and only those bytes are
// unfiltered on which a crop depends. It never reports an error: libpng has to judge the image.
#pragma once

#include <optional>
#include <string_view>

#include "image/core/pixels.h"

namespace pyshard::image {

// `chunks` starts at the first IDAT of an image that is not interlaced. Returns rows from the top
// of the image, of which those in `region` are unfiltered up to its right edge. A pixel of under 8
// bits counts as one channel. Nothing at anything irregular, or if the rows would be too large.
std::optional<Pixels> read_png_rows(std::string_view chunks, Size size, int pixel_bits, Rect region,
                                    Buffer& buffer);

}  // namespace pyshard::image
