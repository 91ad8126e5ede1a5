// What the first bytes of a JPEG, PNG or WebP image tell, without its codec. Any bytes are safe.
#pragma once

#include <optional>
#include <string_view>

#include "image/core/pixels.h"

namespace pyshard::image {

// The size of the image that starts with `head`, or that is `head` if `is_whole`. With `upright`,
// it is the size after the EXIF turn. Nothing if these bytes do not tell.
std::optional<Size> size_in_header(std::string_view head, bool is_whole, bool upright);

// Whether there is metadata, which Pillow has to search.
bool png_may_have_orientation(std::string_view png);
bool webp_may_have_orientation(std::string_view webp);

bool png_is_animated(std::string_view png);

}  // namespace pyshard::image
