// The maps of warps, computed as Pillow and torchvision compute them.
#pragma once

#include <array>
#include <optional>

#include "image/core/pixels.h"
#include "image/ops/arithmetic.h"

namespace pyshard::image {

// The output's point (x, y) shows the input's (m[0] x + m[1] y + m[2], m[3] x + m[4] y + m[5]),
// divided by m[6] x + m[7] y + 1. Points are counted from the image's corner.
using Matrix = std::array<double, 8>;
using Point = std::array<double, 2>;  // x, y
using Corners = std::array<Point, 4>;

inline bool is_affine(const Matrix& m) { return m[6] == 0 && m[7] == 0; }
inline Point centre_of(Size size) { return {size.width / 2.0, size.height / 2.0}; }
// For an affine map.
inline Point mapped(const Matrix& m, double x, double y) {
  return {m[0] * x + m[1] * y + m[2], m[3] * x + m[4] * y + m[5]};
}

// Anticlockwise.
Matrix rotation(double degrees, Point centre);
// The size that holds all of a rotated image.
Size expanded(const Matrix& rotation, Size size, Arithmetic arithmetic);
// The same map for an output of another size, with the same centre.
Matrix recentred(Matrix matrix, Size from, Size to);
// Shears, turns clockwise and scales about `centre`, and then shifts. Angles are in degrees.
Matrix affinity(Point centre, double degrees, Point shift, double scale, Point shear);
// The map that shows the corners `from` at `to`, unless these are degenerate.
std::optional<Matrix> homography(const Corners& from, const Corners& to);

}  // namespace pyshard::image
