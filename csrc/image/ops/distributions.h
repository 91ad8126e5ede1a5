// Draws beyond the uniform ones.
#pragma once

#include <array>
#include <vector>

#include "base/hash.h"

namespace pyshard::image {

float standard_normal(Random& random);
// `count` shares that add up to 1, from a symmetric Dirichlet distribution.
std::vector<float> dirichlet(double alpha, int count, Random& random);
// The standard normal distribution's values at evenly spaced probabilities. Picking from them is
// much faster than standard_normal.
inline constexpr size_t kQuantiles = 1 << 14;
const std::array<float, kQuantiles>& normal_quantiles();

}  // namespace pyshard::image
