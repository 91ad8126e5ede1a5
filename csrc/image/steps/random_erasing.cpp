#include <algorithm>

#include "image/ops/distributions.h"
#include "image/steps/draw_rect.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class RandomErasing final : public Step {
 public:
  RandomErasing(Range scale, Range ratio, const std::optional<Values>& values, bool in_pixels)
      : scale_(scale), ratio_(ratio), values_(values), in_pixels_(in_pixels) {}

  bool draws() const override { return true; }

  void apply(Canvas& canvas, Random& random) const override {
    const Rect rect = draw_erased(canvas.size(), scale_, ratio_, random);
    const uint64_t noise_seed = random.bits();
    if (!in_pixels_ || !values_) return canvas.erase({rect, values_, noise_seed});
    const Pixels part = canvas.pixels().crop(rect);
    for (int y = 0; y < rect.height; ++y) {
      for (int x = 0; x < rect.width; ++x) {
        std::transform(values_->begin(), values_->begin() + part.channels, part.at(y, x),
                       [](float value) { return static_cast<uint8_t>(value); });
      }
    }
  }

 private:
  Range scale_;
  Range ratio_;
  std::optional<Values> values_;
  bool in_pixels_;
};

class EraseSeveral final : public Step {
 public:
  EraseSeveral(Range scale, Range ratio, std::array<int, 2> count, ErasedWith with)
      : scale_(scale), ratio_(ratio), count_(count), with_(with) {}

  bool draws() const override { return true; }

  void apply(Canvas& canvas, Random& random) const override {
    const int count = draw_count(count_, random);
    for (int i = 0; i < count; ++i) {
      const Range scale{scale_[0] / count, scale_[1] / count};
      Erasure erasure{draw_erased(canvas.size(), scale, ratio_, random), Values{}, random.bits(),
                      quantiles_};
      if (with_ == ErasedWith::kNoise) erasure.values.reset();
      if (with_ == ErasedWith::kRandomColour) {
        erasure.values = {standard_normal(random), standard_normal(random),
                          standard_normal(random)};
      }
      canvas.erase(erasure);
    }
  }

 private:
  Range scale_;
  Range ratio_;
  std::array<int, 2> count_;
  ErasedWith with_;
  // Made now, and not by a thread that a fork could leave behind half way.
  const float* quantiles_ = normal_quantiles().data();
};

}  // namespace

Rect draw_erased(Size size, Range scale, Range ratio, Random& random) {
  // Here the ratio is height to width.
  const auto fits = [&](double height, double width) {
    return height < size.height && width < size.width;
  };
  return draw_rect(size, scale, {1 / ratio[1], 1 / ratio[0]}, random, fits).value_or(Rect{});
}

StepPtr random_erasing(Range scale, Range ratio, const std::optional<Values>& values,
                       bool in_pixels) {
  return std::make_shared<RandomErasing>(scale, ratio, values, in_pixels);
}

StepPtr erase_several(Range scale, Range ratio, std::array<int, 2> count, ErasedWith with) {
  return std::make_shared<EraseSeveral>(scale, ratio, count, with);
}

}  // namespace pyshard::image::steps
