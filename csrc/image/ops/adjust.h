// Changes of tone and colour, in place, with the arithmetic of Pillow's ImageEnhance and ImageOps.
#pragma once

#include "image/core/pixels.h"

namespace pyshard::image {

// A factor of 1 changes nothing.
void adjust_brightness(const Pixels& pixels, double factor);
void adjust_contrast(const Pixels& pixels, double factor);
void adjust_saturation(const Pixels& pixels, double factor);
void adjust_sharpness(const Pixels& pixels, double factor);
// `turns` is from -0.5 to 0.5.
void shift_hue(const Pixels& pixels, double turns);

void posterize(const Pixels& pixels, int bits);
// Inverts the levels from `threshold` up.
void solarize(const Pixels& pixels, double threshold);
void autocontrast(const Pixels& pixels);
void equalize(const Pixels& pixels);

}  // namespace pyshard::image
