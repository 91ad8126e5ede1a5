// The fast way to a PNG's rows. It inflates them down to a crop's last row, and unfilters only the
// bytes on which the crop depends. It never reports an error: libpng has to judge the image.
#pragma once

#include <optional>
#include <string_view>

#include "image/core/pixels.h"

namespace pyshard::image {

// `chunks` starts at the first IDAT of an image that is not interlaced, and its CRCs are not
// checked here. Returns rows from the top left corner of the image, in which only `region` is
// valid. A pixel of under 8 bits counts as one channel. Nothing at anything irregular, or if the
// rows would be too large.
std::optional<Pixels> read_png_rows(std::string_view chunks, Size size, int pixel_bits, Rect region,
                                    Buffer& buffer);

}  // namespace pyshard::image
