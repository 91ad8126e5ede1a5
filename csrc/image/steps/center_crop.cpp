#include <algorithm>
#include <cmath>

#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class CenterCrop final : public Step {
 public:
  explicit CenterCrop(Size size) : size_(size) {}

  Shape shape_after(Shape before) const override { return {size_, before.channels}; }

  bool defers(const Canvas& canvas) const override { return canvas.size().covers(size_); }

  void apply(Canvas& canvas, Random& /*random*/) const override {
    const Size size = canvas.size();
    const Rect rect{start(size.height, size_.height), start(size.width, size_.width), size_.height,
                    size_.width};
    canvas.geometry().crop = rect;
    const Rect inside{std::max(rect.top, 0), std::max(rect.left, 0),
                      std::min(rect.height, size.height), std::min(rect.width, size.width)};
    canvas.crop(inside);
    pad(canvas,
        {inside.left - rect.left, inside.top - rect.top, rect.right() - inside.right(),
         rect.bottom() - inside.bottom()},
        {}, PadMode::kConstant);
  }

 private:
  // Negative where the image is smaller than the crop. Halves round to even, as in Python.
  static int start(int have, int want) {
    return have < want ? -((want - have) / 2)
                       : static_cast<int>(std::nearbyint((have - want) / 2.0));
  }

  Size size_;
};

}  // namespace

StepPtr center_crop(Size size) { return std::make_shared<CenterCrop>(size); }

}  // namespace pyshard::image::steps
