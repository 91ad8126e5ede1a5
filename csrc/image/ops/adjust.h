// Changes of tone and colour, in place.
#pragma once

#include "image/core/pixels.h"
#include "image/ops/arithmetic.h"

namespace pyshard::image {

// A factor of 1 changes nothing.
void adjust_brightness(const Pixels& pixels, double factor, Arithmetic arithmetic);
void adjust_contrast(const Pixels& pixels, double factor, Arithmetic arithmetic);
void adjust_saturation(const Pixels& pixels, double factor, Arithmetic arithmetic);
void adjust_sharpness(const Pixels& pixels, double factor, Arithmetic arithmetic);
// `turns` is from -0.5 to 0.5.
void shift_hue(const Pixels& pixels, double turns, Arithmetic arithmetic);
// From three channels to the one or three of `grey`, which is another image.
void make_grey(const Pixels& rgb, Arithmetic arithmetic, const Pixels& grey);
// Moves `pixels` by `share` of the way to `other`, as Image.blend does.
void blend_with(const Pixels& pixels, const Pixels& other, float share);

void posterize(const Pixels& pixels, int bits);
// Inverts the levels from `threshold` up.
void solarize(const Pixels& pixels, double threshold);
// Adds to the levels below 128.
void lift_shadows(const Pixels& pixels, int levels);
void autocontrast(const Pixels& pixels, Arithmetic arithmetic);
void equalize(const Pixels& pixels);

}  // namespace pyshard::image
