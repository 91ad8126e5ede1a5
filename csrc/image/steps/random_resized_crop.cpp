#include <algorithm>
#include <cmath>

#include "image/steps/draw_rect.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class RandomResizedCrop final : public Step {
 public:
  RandomResizedCrop(Size size, Range scale, Range ratio, Interpolation interpolation,
                    PassOrder pass_order)
      : size_(size),
        scale_(scale),
        ratio_(ratio),
        interpolation_(interpolation),
        pass_order_(pass_order) {}

  Shape shape_after(Shape before) const override { return {size_, before.channels}; }
  bool draws() const override { return true; }
  bool defers(const Canvas& canvas) const override { return canvas.defers_resize(); }

  void apply(Canvas& canvas, Random& random) const override {
    canvas.geometry().crop = draw_resized_crop(canvas.size(), scale_, ratio_, random);
    canvas.crop(canvas.geometry().crop);
    canvas.resize(size_, interpolation_, pass_order_);
  }

 private:
  Size size_;
  Range scale_;
  Range ratio_;
  Interpolation interpolation_;
  PassOrder pass_order_;
};

}  // namespace

Rect draw_resized_crop(Size size, Range scale, Range ratio, Random& random) {
  const auto fits = [&](double height, double width) {
    return height >= 1 && height <= size.height && width >= 1 && width <= size.width;
  };
  if (const auto rect = draw_rect(size, scale, ratio, random, fits)) return *rect;
  // The largest centred crop whose aspect is in range.
  const auto fit = [](double wanted, int most) {
    return static_cast<int>(std::clamp<double>(std::nearbyint(wanted), 1, most));
  };
  const int height = fit(size.width / ratio[0], size.height);
  const int width = fit(size.height * ratio[1], size.width);
  return {(size.height - height) / 2, (size.width - width) / 2, height, width};
}

StepPtr random_resized_crop(Size size, Range scale, Range ratio, Interpolation interpolation,
                            PassOrder pass_order) {
  return std::make_shared<RandomResizedCrop>(size, scale, ratio, interpolation, pass_order);
}

}  // namespace pyshard::image::steps
