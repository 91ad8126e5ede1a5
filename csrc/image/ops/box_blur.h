#pragma once

#include "image/core/pixels.h"

namespace pyshard::image {

// Pillow's GaussianBlur filter, which is three box blurs along each axis. The result is in
// `pixels`; `spare` has the same shape, and is overwritten.
void blur_as_pillow(const Pixels& pixels, float radius, const Pixels& spare);

}  // namespace pyshard::image
