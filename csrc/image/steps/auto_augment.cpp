// RandAugment and TrivialAugmentWide, which differ only in their magnitudes.
#include <cmath>
#include <utility>

#include "image/ops/adjust.h"
#include "image/ops/warp.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

enum class Operation : uint8_t {
  kIdentity,
  kShearX,
  kShearY,
  kTranslateX,
  kTranslateY,
  kRotate,
  kBrightness,
  kColor,
  kContrast,
  kSharpness,
  kPosterize,
  kSolarize,
  kAutoContrast,
  kEqualize,
};

class AutoAugment final : public Step {
 public:
  AutoAugment(int count, std::vector<Magnitudes> bins, bool bilinear, Colour fill)
      : count_(count), bins_(std::move(bins)), bilinear_(bilinear), fill_(fill) {}

  bool draws() const override { return true; }

  void apply(Canvas& canvas, Random& random) const override {
    constexpr int kOperations = static_cast<int>(Operation::kEqualize) + 1;
    for (int i = 0; i < count_; ++i) {
      const auto operation = static_cast<Operation>(random.below(kOperations));
      const Magnitudes& magnitudes = bins_[random.below(static_cast<int>(bins_.size()))];
      perform(canvas, operation, magnitudes, random.below(2) == 0 ? 1 : -1);
    }
  }

 private:
  void perform(Canvas& canvas, Operation operation, const Magnitudes& by, double sign) const {
    const auto shift = [&](int side) {
      return -sign * std::trunc(static_cast<float>(by.shift_pixels + by.shift_share * side));
    };
    const double factor = 1 + sign * by.enhance;
    switch (operation) {
      case Operation::kIdentity:
        return;
      case Operation::kShearX:
        return move(canvas, {1, sign * by.shear, 0, 0, 1, 0});
      case Operation::kShearY:
        return move(canvas, {1, 0, 0, sign * by.shear, 1, 0});
      case Operation::kTranslateX:
        return move(canvas, {1, 0, shift(canvas.size().width), 0, 1, 0});
      case Operation::kTranslateY:
        return move(canvas, {1, 0, 0, 0, 1, shift(canvas.size().height)});
      case Operation::kRotate:
        return move(canvas, rotation(sign * by.degrees, canvas.size()));
      case Operation::kBrightness:
        return adjust_brightness(canvas.pixels(), factor);
      case Operation::kColor:
        return adjust_saturation(canvas.pixels(), factor);
      case Operation::kContrast:
        return adjust_contrast(canvas.pixels(), factor);
      case Operation::kSharpness:
        return adjust_sharpness(canvas.pixels(), factor);
      case Operation::kPosterize:
        return posterize(canvas.pixels(), by.bits);
      case Operation::kSolarize:
        return image::solarize(canvas.pixels(), by.threshold);
      case Operation::kAutoContrast:
        return autocontrast(canvas.pixels());
      case Operation::kEqualize:
        return equalize(canvas.pixels());
    }
  }

  void move(Canvas& canvas, const Matrix& matrix) const {
    const Pixels in = canvas.pixels();
    warp(in, matrix, bilinear_, fill_, canvas.replace(in.size, in.channels));
  }

  int count_;
  std::vector<Magnitudes> bins_;
  bool bilinear_;
  Colour fill_;
};

}  // namespace

StepPtr auto_augment(int count, std::vector<Magnitudes> bins, bool bilinear, Colour fill) {
  return std::make_shared<AutoAugment>(count, std::move(bins), bilinear, fill);
}

}  // namespace pyshard::image::steps
