#include "image/ops/filter.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/bytes.h"

namespace pyshard::image {
namespace {

// The order of the floating-point operations in this file decides how ties round, so it is part
// of matching Pillow. The build turns off their contraction into fused multiply-adds.

struct Triangle {
  static constexpr double kSupport = 1;
  static double at(double x) { return std::max(1.0 - std::abs(x), 0.0); }
};

struct Cubic {  // Keys' kernel, with a = -0.5.
  static constexpr double kSupport = 2;
  static double at(double x) {
    x = std::abs(x);
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
  }
};

struct Lanczos {
  static constexpr double kSupport = 3;
  static double sinc(double x) {
    x *= std::numbers::pi;
    return x == 0 ? 1 : std::sin(x) / x;
  }
  static double at(double x) { return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0; }
};

int nearest_integer(double x) { return static_cast<int>(x + std::copysign(0.5, x)); }

double scale_of(const Axis& axis) {
  return static_cast<double>(axis.to - axis.from) / axis.out_size;
}

template <typename Kernel>
void weigh(const Axis& axis, Filter& filter) {
  const double scale = scale_of(axis);
  const double widening = std::max(scale, 1.0);
  const double support = Kernel::kSupport * widening;
  const double narrowing = 1.0 / widening;
  const size_t pitch = round_up(static_cast<size_t>(std::ceil(support)) * 2 + 2, 2);
  filter.high.assign(pitch * axis.count, 0);
  filter.low.assign(pitch * axis.count, 0);
  std::vector<double> exact(pitch);

  for (int i = 0; i < axis.count; ++i) {
    const double centre = axis.from + (axis.first + i + 0.5) * scale;
    const int first = std::max(nearest_integer(centre - support), 0);
    int count = std::min(nearest_integer(centre + support), axis.in_size) - first;
    double sum = 0;
    for (int k = 0; k < count; ++k) {
      exact[k] = Kernel::at((first + k - centre + 0.5) * narrowing);
      sum += exact[k];
    }
    while (count > 1 && exact[count - 1] == 0) --count;
    for (int k = 0; k < count; ++k) {
      const int weight = nearest_integer(exact[k] / sum * (1 << kWeightBits));
      filter.high[i * pitch + k] = static_cast<int16_t>(weight >> kLowBits);
      filter.low[i * pitch + k] = static_cast<int16_t>(weight & ((1 << kLowBits) - 1));
    }
    filter.outputs[i] = {first, count, i * pitch};
  }
}

void pick_nearest(const Axis& axis, Filter& filter) {
  filter.high = {1 << (kWeightBits - kLowBits), 0};
  filter.low = {0, 0};
  const double scale = scale_of(axis);
  double place = axis.from + scale * 0.5;
  for (int i = -axis.first; i < axis.count; ++i, place += scale) {
    if (i >= 0) filter.outputs[i] = {std::min(static_cast<int>(place), axis.in_size - 1), 1, 0};
  }
}

}  // namespace

void Filter::compute(const Axis& axis, Interpolation interpolation) {
  outputs.resize(axis.count);
  const bool unchanged = axis.from == 0 && axis.to == static_cast<float>(axis.out_size);
  switch (unchanged ? Interpolation::kNearest : interpolation) {
    case Interpolation::kNearest:
      pick_nearest(axis, *this);
      break;
    case Interpolation::kBilinear:
      weigh<Triangle>(axis, *this);
      break;
    case Interpolation::kBicubic:
      weigh<Cubic>(axis, *this);
      break;
    case Interpolation::kLanczos:
      weigh<Lanczos>(axis, *this);
      break;
  }
  in_first = outputs.front().first;
  in_count = 0;
  for (Taps& taps : outputs) {
    taps.first -= in_first;
    in_count = std::max(in_count, taps.first + taps.count);
  }
}

}  // namespace pyshard::image
