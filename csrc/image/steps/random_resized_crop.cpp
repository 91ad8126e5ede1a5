#include <algorithm>
#include <cmath>

#include "image/steps/draw_rect.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class RandomResizedCrop final : public Step {
 public:
  RandomResizedCrop(Size size, Range scale, Range ratio, Resizing how)
      : size_(size), scale_(scale), ratio_(ratio), how_(how) {}

  Shape shape_after(Shape before) const override { return {size_, before.channels}; }
  bool draws() const override { return true; }
  bool defers(const Canvas& canvas) const override { return canvas.defers_resize(); }

  Motion motion() const override { return Motion::kCrop | Motion::kResize | Motion::kRandom; }

  void apply(Canvas& canvas, Random& random) const override {
    canvas.geometry().crop = draw_resized_crop(canvas.size(), scale_, ratio_, random);
    canvas.crop(canvas.geometry().crop);
    canvas.resize(size_, how_.interpolation, how_.rule);
  }

 private:
  Size size_;
  Range scale_;
  Range ratio_;
  Resizing how_;
};

class RandomAreaCrop final : public Step {
 public:
  RandomAreaCrop(Range scale, Range ratio) : scale_(scale), ratio_(ratio) {}

  Shape shape_after(Shape before) const override { return {std::nullopt, before.channels}; }
  bool draws() const override { return true; }
  bool defers(const Canvas& /*canvas*/) const override { return true; }

  Motion motion() const override { return Motion::kCrop | Motion::kRandom; }

  void apply(Canvas& canvas, Random& random) const override {
    const Size size = canvas.size();
    const double aspect = 1.0 * size.width / size.height;
    const Range ratio{aspect * ratio_[0], aspect * ratio_[1]};
    canvas.geometry().crop = draw_resized_crop(size, scale_, ratio, random);
    canvas.crop(canvas.geometry().crop);
  }

 private:
  Range scale_;
  Range ratio_;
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

StepPtr random_resized_crop(Size size, Range scale, Range ratio, Resizing how) {
  return std::make_shared<RandomResizedCrop>(size, scale, ratio, how);
}

StepPtr random_area_crop(Range scale, Range ratio) {
  return std::make_shared<RandomAreaCrop>(scale, ratio);
}

}  // namespace pyshard::image::steps
