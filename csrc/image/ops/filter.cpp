#include "image/ops/filter.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>

#include "base/bytes.h"

namespace pyshard::image {
namespace {

// The order of the floating-point operations in this file decides how ties round, so it is part
// of matching Pillow. The build turns off their contraction into fused multiply-adds.

struct Box {
  static constexpr double kSupport = 0.5;
  static double at(double x) { return x > -0.5 && x <= 0.5 ? 1 : 0; }
};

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

struct Hamming {
  static constexpr double kSupport = 1;
  static double at(double x) {
    if (x == 0) return 1;
    const double window = 0.54F + 0.46F * std::cos(x * std::numbers::pi);
    return std::abs(x) < 1 ? Lanczos::sinc(x) * window : 0;
  }
};

int nearest_integer(double x) { return static_cast<int>(x + std::copysign(0.5, x)); }

double scale_of(const Axis& axis) {
  return static_cast<double>(axis.to - axis.from) / axis.out_size;
}

// The weights of one output after another, before they are rounded.
template <typename Kernel>
class Weigher {
 public:
  explicit Weigher(const Axis& axis)
      : axis_(axis),
        scale_(scale_of(axis)),
        support_(Kernel::kSupport * std::max(scale_, 1.0)),
        narrowing_(1.0 / std::max(scale_, 1.0)),
        exact_(round_up(static_cast<size_t>(std::ceil(support_)) * 2 + 2, 2)) {}

  size_t pitch() const { return exact_.size(); }
  int first() const { return first_; }

  std::span<const double> weights_of(int output) {
    const double centre = axis_.from + (output + 0.5) * scale_;
    first_ = std::max(nearest_integer(centre - support_), 0);
    int count = std::min(nearest_integer(centre + support_), axis_.in_size) - first_;
    double sum = 0;
    for (int k = 0; k < count; ++k) {
      exact_[k] = Kernel::at((first_ + k - centre + 0.5) * narrowing_);
      sum += exact_[k];
    }
    while (count > 1 && exact_[count - 1] == 0) --count;
    for (int k = 0; sum != 0 && k < count; ++k) exact_[k] /= sum;
    return std::span(exact_).first(count);
  }

  // torch keeps as many bits as let the largest weight of any output fit an int16.
  int bits_in_torch() {
    constexpr int kEnough = 1 << 16;  // The weights of further outputs bring nothing new.
    double largest = 0;
    for (int i = 0; i < std::min(axis_.out_size, kEnough); ++i) {
      for (const double weight : weights_of(i)) largest = std::max(largest, weight);
    }
    int bits = 0;
    while (bits < kWeightBits && nearest_integer(largest * (2 << bits)) < 1 << 15) ++bits;
    return bits;
  }

 private:
  Axis axis_;
  double scale_;
  double support_;
  double narrowing_;
  std::vector<double> exact_;
  int first_ = 0;
};

template <typename Kernel>
void weigh(const Axis& axis, ResizeRule rule, Filter& filter) {
  Weigher<Kernel> weigher(axis);
  const int bits = rule == ResizeRule::kTorchBytes ? weigher.bits_in_torch() : kWeightBits;
  const size_t pitch = weigher.pitch();
  filter.high.assign(pitch * axis.count, 0);
  filter.low.assign(pitch * axis.count, 0);
  for (int i = 0; i < axis.count; ++i) {
    const std::span<const double> exact = weigher.weights_of(axis.first + i);
    for (size_t k = 0; k < exact.size(); ++k) {
      const int weight = nearest_integer(exact[k] * (1 << bits)) * (1 << (kWeightBits - bits));
      filter.high[i * pitch + k] = static_cast<int16_t>(weight >> kLowBits);
      filter.low[i * pitch + k] = static_cast<int16_t>(weight & ((1 << kLowBits) - 1));
    }
    filter.outputs[i] = {weigher.first(), static_cast<int>(exact.size()), i * pitch};
  }
}

void pick(const Axis& axis, int output, double place, Filter& filter) {
  filter.outputs[output] = {std::min(static_cast<int>(place), axis.in_size - 1), 1, 0};
}

void pick_nearest(const Axis& axis, Filter& filter) {
  const double scale = scale_of(axis);
  double place = axis.from + scale * 0.5;
  for (int i = -axis.first; i < axis.count; ++i, place += scale) {
    if (i >= 0) pick(axis, i, place, filter);
  }
}

// Its "nearest" goes by the outputs' edges, and its "nearest-exact" by their centres.
void pick_as_torch(const Axis& axis, bool centres, Filter& filter) {
  const auto scale = static_cast<float>(scale_of(axis));
  for (int i = 0; i < axis.count; ++i) {
    const auto output = static_cast<float>(axis.first + i);
    const float place = centres ? std::fma(output + 0.5F, scale, -0.5F) + 0.5F : output * scale;
    pick(axis, i, axis.from + place, filter);
  }
}

}  // namespace

void Filter::compute(const Axis& axis, Interpolation interpolation, ResizeRule rule) {
  outputs.resize(axis.count);
  const bool unchanged = axis.only_crops();
  switch (unchanged ? Interpolation::kNearest : interpolation) {
    case Interpolation::kNearest:
    case Interpolation::kNearestExact:
      high = {1 << (kWeightBits - kLowBits), 0};
      low = {0, 0};
      if (unchanged || rule < ResizeRule::kTorchBytes) {
        pick_nearest(axis, *this);
      } else {
        pick_as_torch(axis, interpolation == Interpolation::kNearestExact, *this);
      }
      break;
    case Interpolation::kBox:
      weigh<Box>(axis, rule, *this);
      break;
    case Interpolation::kBilinear:
      weigh<Triangle>(axis, rule, *this);
      break;
    case Interpolation::kHamming:
      weigh<Hamming>(axis, rule, *this);
      break;
    case Interpolation::kBicubic:
      weigh<Cubic>(axis, rule, *this);
      break;
    case Interpolation::kLanczos:
      weigh<Lanczos>(axis, rule, *this);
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
