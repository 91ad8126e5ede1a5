#pragma once

#include <cmath>
#include <optional>

#include "image/steps/steps.h"

namespace pyshard::image::steps {

// Tries ten times for a rectangle, of a uniform share of the area and a log-uniform ratio of width
// to height, whose sides `fit`, and puts it at a uniform place.
template <typename Fit>
std::optional<Rect> draw_rect(Size size, Range scale, Range ratio, Random& random, Fit fit) {
  constexpr int kAttempts = 10;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area = static_cast<double>(size.area()) * random.uniform(scale[0], scale[1]);
    const double aspect = std::exp(random.uniform(std::log(ratio[0]), std::log(ratio[1])));
    const double height = std::nearbyint(std::sqrt(area / aspect));
    const double width = std::nearbyint(std::sqrt(area * aspect));
    if (fit(height, width)) {
      Rect rect{0, 0, static_cast<int>(height), static_cast<int>(width)};
      rect.top = random.below(size.height - rect.height + 1);
      rect.left = random.below(size.width - rect.width + 1);
      return rect;
    }
  }
  return std::nullopt;
}

}  // namespace pyshard::image::steps
