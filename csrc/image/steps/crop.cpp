// A fixed crop, crops that pad where the image is smaller, and the trimming of a border.
#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "base/error.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class Crop final : public Step {
 public:
  explicit Crop(Rect rect) : rect_(rect) {}

  Shape shape_after(Shape before) const override { return {rect_.size(), before.channels}; }
  bool defers(const Canvas& /*canvas*/) const override { return true; }

  Motion motion() const override { return Motion::kCrop; }

  void apply(Canvas& canvas, Random& /*random*/) const override {
    if (std::min({rect_.top, rect_.left, rect_.height - 1, rect_.width - 1}) < 0 ||
        !canvas.size().covers({rect_.bottom(), rect_.right()})) {
      throw std::invalid_argument("the crop does not lie inside the image");
    }
    canvas.crop(rect_);
  }

 private:
  Rect rect_;
};

class CropOrPad final : public Step {
 public:
  CropOrPad(Size size, Placement placement, Values fill, PadMode mode)
      : size_(size), placement_(placement), fill_(fill), mode_(mode) {}

  Shape shape_after(Shape before) const override { return {size_, before.channels}; }
  bool draws() const override { return placement_ == Placement::kRandom; }
  bool defers(const Canvas& canvas) const override { return canvas.size().covers(size_); }

  Motion motion() const override {
    return Motion::kCrop | Motion::kPad | only_if(draws(), Motion::kRandom);
  }

  void apply(Canvas& canvas, Random& random) const override {
    const Size size = canvas.size();
    const Rect rect{start(size.height - size_.height, random),
                    start(size.width - size_.width, random), size_.height, size_.width};
    canvas.geometry().crop = rect;
    const Rect inside{std::max(rect.top, 0), std::max(rect.left, 0),
                      std::min(rect.height, size.height), std::min(rect.width, size.width)};
    canvas.crop(inside);
    pad(canvas,
        {inside.left - rect.left, inside.top - rect.top, rect.right() - inside.right(),
         rect.bottom() - inside.bottom()},
        fill_, mode_);
  }

 private:
  // Both are negative where the image is smaller than the crop.
  int start(int room, Random& random) const {
    if (placement_ == Placement::kRandom)
      return std::min(room, 0) + random.below(std::abs(room) + 1);
    if (room < 0 || placement_ == Placement::kCentreDown) return room / 2;
    return static_cast<int>(std::nearbyint(room / 2.0));
  }

  Size size_;
  Placement placement_;
  Values fill_;
  PadMode mode_;
};

class Trim final : public Step {
 public:
  explicit Trim(int border) : border_(border) {}

  Shape shape_after(Shape before) const override { return {std::nullopt, before.channels}; }
  bool defers(const Canvas& /*canvas*/) const override { return true; }

  Motion motion() const override { return Motion::kCrop; }

  void apply(Canvas& canvas, Random& /*random*/) const override {
    const auto [height, width] = canvas.size();
    if (std::min(height, width) <= 2 * border_) {
      throw DataError("trimming a border of " + std::to_string(border_) + " leaves nothing of " +
                      std::to_string(width) + "x" + std::to_string(height) + " pixels");
    }
    canvas.geometry().crop = {border_, border_, height - 2 * border_, width - 2 * border_};
    canvas.crop(canvas.geometry().crop);
  }

 private:
  int border_;
};

}  // namespace

StepPtr crop(Rect rect) { return std::make_shared<Crop>(rect); }

StepPtr crop_or_pad(Size size, Placement placement, Values fill, PadMode mode) {
  return std::make_shared<CropOrPad>(size, placement, fill, mode);
}

StepPtr trim(int border) { return std::make_shared<Trim>(border); }

}  // namespace pyshard::image::steps
