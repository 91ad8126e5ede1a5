// Affine warps that keep the image's size, with the sampling of Pillow's Image.transform.
#pragma once

#include <array>

#include "image/core/colour.h"
#include "image/core/pixels.h"

namespace pyshard::image {

// The output's point (x, y) shows the input's (m[0] x + m[1] y + m[2], m[3] x + m[4] y + m[5]).
using Matrix = std::array<double, 6>;

// Anticlockwise, about the centre.
Matrix rotation(double degrees, Size size);

// `fill` is for the points that lie outside the input.
void warp(const Pixels& in, const Matrix& matrix, bool bilinear, Colour fill, const Pixels& out);

}  // namespace pyshard::image
