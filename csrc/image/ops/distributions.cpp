#include "image/ops/distributions.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace pyshard::image {
namespace {

// Marsaglia and Tsang's method. As a logarithm, since a small `alpha` gives values that underflow.
double log_of_gamma_draw(double alpha, Random& random) {
  if (alpha < 1) {
    const double shrinkage = std::log(1 - random.uniform()) / alpha;
    return log_of_gamma_draw(alpha + 1, random) + shrinkage;
  }
  const double d = alpha - 1.0 / 3;
  for (;;) {
    const double x = standard_normal(random);
    const double v = std::pow(1 + x / std::sqrt(9 * d), 3);
    if (v > 0 && std::log(1 - random.uniform()) < x * x / 2 + d * (1 - v + std::log(v))) {
      return std::log(d * v);
    }
  }
}

}  // namespace

// Box and Muller's method.
float standard_normal(Random& random) {
  const float radius = std::sqrt(-2 * std::log(static_cast<float>(1 - random.uniform())));
  return radius * std::cos(static_cast<float>(2 * std::numbers::pi * random.uniform()));
}

std::vector<float> dirichlet(double alpha, int count, Random& random) {
  std::vector<double> draws(count);
  for (double& draw : draws) draw = log_of_gamma_draw(alpha, random);
  const double largest = std::ranges::max(draws);
  double sum = 0;
  for (double& draw : draws) sum += draw = std::exp(draw - largest);
  std::vector<float> shares(count);
  std::ranges::transform(draws, shares.begin(),
                         [sum](double draw) { return static_cast<float>(draw / sum); });
  return shares;
}

const std::array<float, kQuantiles>& normal_quantiles() {
  static const auto table = [] {
    std::array<float, kQuantiles> values{};
    double x = 0;
    for (size_t i = kQuantiles / 2; i < kQuantiles; ++i) {
      const double wanted = (static_cast<double>(i) + 0.5) / kQuantiles;
      for (int step = 0; step < 4; ++step) {  // Newton's method, from the quantile before.
        const double density = std::exp(-x * x / 2) / std::sqrt(2 * std::numbers::pi);
        x += (wanted - std::erfc(-x / std::numbers::sqrt2) / 2) / density;
      }
      values[i] = static_cast<float>(x);
      values[kQuantiles - 1 - i] = -values[i];
    }
    return values;
  }();
  return table;
}

}  // namespace pyshard::image
