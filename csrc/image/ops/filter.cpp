#include "image/ops/filter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <span>

#include "base/bytes.h"
#include "image/kernels/vectorize.h"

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
    const double inner = (1.5 * x - 2.5) * x * x + 1;
    const double outer = (((x - 5) * x + 8) * x - 4) * -0.5;
    return x < 1 ? inner : (x < 2 ? outer : 0);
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

// The weights of a few outputs at a time, in loops that the compiler vectorises.
template <typename Kernel>
class Weigher {
 public:
  static constexpr int kLot = 16;
  template <typename T>
  using Lot = std::array<T, kLot>;

  // On a float tensor, torch places the outputs in single precision, which shows in large images.
  Weigher(const Axis& axis, bool in_floats)
      : axis_(axis),
        in_floats_(in_floats),
        scale_(placed(scale_of(axis))),
        support_(Kernel::kSupport * std::max(scale_, 1.0)),
        narrowing_(1.0 / std::max(scale_, 1.0)),
        exact_(std::min(static_cast<int>(2 * support_) + 2, axis.in_size)) {}

  size_t most_taps() const { return exact_.size(); }
  const Lot<int>& firsts() const { return firsts_; }
  const Lot<int>& counts() const { return counts_; }

  // Before they are rounded, by tap. Those beyond an output's count are zero.
  std::span<const Lot<double>> weights_from(int output) {
    Lot<double> centres;
    Lot<int> firsts;
    Lot<int> spans;
    for (int i = 0; i < kLot; ++i) {
      centres[i] = placed(axis_.from + (std::min(output + i, axis_.out_size - 1) + 0.5) * scale_);
      firsts[i] = std::max(nearest_integer(centres[i] - support_), 0);
      spans[i] = std::min(nearest_integer(centres[i] + support_), axis_.in_size) - firsts[i];
    }
    const std::span taps = std::span(exact_).first(std::ranges::max(spans));
    const double narrowing = narrowing_;
    Lot<double> sums{};
    Lot<int> counts;
    counts.fill(1);
    for (int k = 0; k < std::ssize(taps); ++k) {
      Lot<double> weights;
#pragma GCC unroll 1
      for (int i = 0; i < kLot; ++i) {
        const double weight = Kernel::at((firsts[i] + k - centres[i] + 0.5) * narrowing);
        weights[i] = k < spans[i] ? weight : 0;
        sums[i] += weights[i];
        counts[i] = weights[i] != 0 ? k + 1 : counts[i];
      }
      taps[k] = weights;
    }
    for (double& sum : sums) sum = sum != 0 ? sum : 1;
    for (Lot<double>& weights : taps) {
      for (int i = 0; i < kLot; ++i) weights[i] /= sums[i];
    }
    firsts_ = firsts;
    counts_ = counts;
    return taps;
  }

  // torch keeps as many bits as let the largest weight of any output fit an int16.
  int bits_in_torch() {
    constexpr int kEnough = 1 << 16;  // The weights of further outputs bring nothing new.
    Lot<double> largest{};
    for (int first = 0; first < std::min(axis_.out_size, kEnough); first += kLot) {
      for (const Lot<double>& weights : weights_from(first)) {
        for (int i = 0; i < kLot; ++i) largest[i] = std::max(largest[i], weights[i]);
      }
    }
    const double most = std::ranges::max(largest);
    int bits = 0;
    while (bits < kWeightBits && nearest_integer(most * (2 << bits)) < 1 << 15) ++bits;
    return bits;
  }

 private:
  double placed(double x) const { return in_floats_ ? static_cast<float>(x) : x; }

  Axis axis_;
  bool in_floats_;
  double scale_;
  double support_;
  double narrowing_;
  std::vector<Lot<double>> exact_;
  Lot<int> firsts_{};
  Lot<int> counts_{};
};

template <typename Kernel>
void weigh(const Axis& axis, ResizeRule rule, Filter& filter) {
  constexpr int kLot = Weigher<Kernel>::kLot;
  Weigher<Kernel> weigher(axis, rule == ResizeRule::kFloatTensor);
  const size_t pitch = filter.pitch = round_up(weigher.most_taps(), 4);
  filter.weights.assign(pitch * axis.count, 0);
  vectorized([&] {
    const int bits = rule == ResizeRule::kTorchBytes ? weigher.bits_in_torch() : kWeightBits;
    const double unit = 1 << bits;
    for (int first = 0; first < axis.count; first += kLot) {
      const int count = std::min(kLot, axis.count - first);
      int32_t* out = &filter.weights[first * pitch];
      for (const auto& exact : weigher.weights_from(axis.first + first)) {
        std::array<int32_t, kLot> rounded;
#pragma GCC unroll 1
        for (int i = 0; i < kLot; ++i) {
          rounded[i] = nearest_integer(exact[i] * unit) << (kWeightBits - bits);
        }
        for (int i = 0; i < count; ++i) out[i * pitch] = rounded[i];
        ++out;
      }
      for (int i = 0; i < count; ++i) {
        filter.outputs[first + i] = {weigher.firsts()[i], weigher.counts()[i], (first + i) * pitch};
      }
    }
  });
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
      weights = {1 << kWeightBits, 0, 0, 0};
      pitch = weights.size();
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
  high.resize(weights.size());
  low.resize(weights.size());
  vectorized([this] {
    std::ranges::transform(weights, high.begin(),
                           [](int32_t weight) { return weight >> kLowBits; });
    std::ranges::transform(weights, low.begin(),
                           [](int32_t weight) { return weight & ((1 << kLowBits) - 1); });
  });
  const int first = outputs.front().first;
  int end = 0;
  for (Taps& taps : outputs) {
    taps.first -= first;
    end = std::max(end, taps.first + taps.count);
  }
  in_first = first;
  in_count = end;
}

}  // namespace pyshard::image
