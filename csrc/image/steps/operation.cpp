#include <algorithm>
#include <cmath>
#include <utility>

#include "image/ops/adjust.h"
#include "image/ops/box_blur.h"
#include "image/ops/distributions.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

void blur(Canvas& canvas, double radius) {
  const Pixels pixels = canvas.pixels();
  blur_as_pillow(pixels, static_cast<float>(radius), canvas.spare());
}

bool warps(Operation operation) {
  return operation == Operation::kShearX || operation == Operation::kShearY ||
         operation == Operation::kShiftX || operation == Operation::kShiftY ||
         operation == Operation::kRotate;
}

void perform(Canvas& canvas, Operation operation, double by, const Style& style) {
  const Size size = canvas.size();
  switch (operation) {
    case Operation::kIdentity:
      return;
    case Operation::kShearX:
      return warp(canvas, {1, by, 0, 0, 1, 0}, size, style);
    case Operation::kShearY:
      return warp(canvas, {1, 0, 0, by, 1, 0}, size, style);
    case Operation::kShiftX:
      return warp(canvas, {1, 0, by, 0, 1, 0}, size, style);
    case Operation::kShiftY:
      return warp(canvas, {1, 0, 0, 0, 1, by}, size, style);
    case Operation::kRotate:
      return warp(canvas, rotation(by, centre_of(size)), size, style);
    case Operation::kBrightness:
      return adjust_brightness(canvas.pixels(), by, style.arithmetic);
    case Operation::kSaturation:
      return adjust_saturation(canvas.pixels(), by, style.arithmetic);
    case Operation::kContrast:
      return adjust_contrast(canvas.pixels(), by, style.arithmetic);
    case Operation::kSharpness:
      return adjust_sharpness(canvas.pixels(), by, style.arithmetic);
    case Operation::kPosterize:
      return posterize(canvas.pixels(), static_cast<int>(by));
    case Operation::kSolarize:
      return solarize(canvas.pixels(), by);
    case Operation::kLiftShadows:
      return lift_shadows(canvas.pixels(), static_cast<int>(by));
    case Operation::kAutoContrast:
      return autocontrast(canvas.pixels(), style.arithmetic);
    case Operation::kEqualize:
      return equalize(canvas.pixels());
    case Operation::kBlur:
      return blur(canvas, by);
  }
}

// A level and a sign are always drawn, needed or not: the draws of RandAugment are frozen so.
double draw(const Amount& amount, int side, Random& random) {
  double level = amount.levels[random.below(static_cast<int>(amount.levels.size()))];
  if (std::isinf(amount.deviation)) {
    level *= random.uniform();
  } else if (amount.deviation > 0) {
    level += amount.deviation * standard_normal(random);
  }
  double value = std::clamp(level, 0.0, amount.most_level) * amount.slope;
  if (amount.by_side) value *= side;
  // torchvision truncates its shifts from single precision.
  if (amount.whole) value = std::trunc(amount.by_side ? static_cast<float>(value) : value);
  if (random.below(2) == 1 && amount.either_sign) value = -value;
  value = std::clamp(amount.base + value, amount.limits[0], amount.limits[1]);
  return amount.from ? random.uniform(*amount.from, value) : value;
}

class Drawn final : public Step {
 public:
  Drawn(Operation operation, Amount amount, const Style& style)
      : operation_(operation), amount_(std::move(amount)), style_(style) {}

  bool draws() const override { return true; }

  Motion motion() const override {
    return only_if(warps(operation_), Motion::kWarp | Motion::kRandom);
  }

  void apply(Canvas& canvas, Random& random) const override {
    const int side = operation_ == Operation::kShiftY ? canvas.size().height : canvas.size().width;
    perform(canvas, operation_, draw(amount_, side, random), style_);
  }

 private:
  Operation operation_;
  Amount amount_;
  Style style_;
};

class Fixed final : public Step {
 public:
  Fixed(Operation operation, double amount, const Style& style)
      : operation_(operation), amount_(amount), style_(style) {}

  Motion motion() const override { return only_if(warps(operation_), Motion::kWarp); }

  void apply(Canvas& canvas, Random& /*random*/) const override {
    perform(canvas, operation_, amount_, style_);
  }

 private:
  Operation operation_;
  double amount_;
  Style style_;
};

}  // namespace

StepPtr operation(Operation operation, Amount amount, Style style) {
  return std::make_shared<Drawn>(operation, std::move(amount), style);
}

StepPtr fixed_operation(Operation operation, double amount, Style style) {
  return std::make_shared<Fixed>(operation, amount, style);
}

}  // namespace pyshard::image::steps
