// Affine and perspective warps.
#pragma once

#include <functional>
#include <optional>
#include <span>

#include "image/core/colour.h"
#include "image/ops/filter.h"
#include "image/ops/matrix.h"

namespace pyshard::image {

// How an operation is carried out. Only warps need more than the arithmetic.
struct Style {
  Arithmetic arithmetic = Arithmetic::kPillow;
  // Nearest, bilinear or, with Pillow's arithmetic, bicubic.
  Interpolation interpolation = Interpolation::kNearest;
  // For what lies outside the input. None is black too, but has torch fade the edge less.
  std::optional<Colour> fill;
};

// `out` is all of a Buffer's image.
void warp_as_pillow(const Pixels& in, const Matrix& matrix, const Style& style, const Pixels& out);
void warp_as_torch(const Pixels& in, const Matrix& matrix, const Style& style, const Pixels& out);

// Tells, in runs and in the output's order, the nearest row and column of the input for each pixel.
// They may lie outside it.
using Places = std::span<const int>;
void for_nearest_in_torch(const Matrix& matrix, Size in, Size out,
                          const std::function<void(Places rows, Places columns)>& use);

}  // namespace pyshard::image
