#include "image/steps/draw_rect.h"

#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class RandomErasing final : public Step {
 public:
  RandomErasing(Range scale, Range ratio, const std::optional<Values>& values)
      : scale_(scale), ratio_(ratio), values_(values) {}

  bool draws() const override { return true; }

  void apply(Canvas& canvas, Random& random) const override {
    const Rect rect = draw_erased(canvas.size(), scale_, ratio_, random);
    canvas.erase({rect, values_, random.bits()});
  }

 private:
  Range scale_;
  Range ratio_;
  std::optional<Values> values_;
};

}  // namespace

Rect draw_erased(Size size, Range scale, Range ratio, Random& random) {
  // Here the ratio is height to width.
  const auto fits = [&](double height, double width) {
    return height < size.height && width < size.width;
  };
  return draw_rect(size, scale, {1 / ratio[1], 1 / ratio[0]}, random, fits).value_or(Rect{});
}

StepPtr random_erasing(Range scale, Range ratio, const std::optional<Values>& values) {
  return std::make_shared<RandomErasing>(scale, ratio, values);
}

}  // namespace pyshard::image::steps
