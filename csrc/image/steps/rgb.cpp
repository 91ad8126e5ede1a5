#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class Rgb final : public Step {
 public:
  Shape shape_after(Shape before) const override { return {before.size, 3}; }

  void apply(Canvas& canvas, Random& /*random*/) const override {
    if (canvas.channels() == 3) return;
    const Pixels grey = canvas.pixels();
    grey_to_rgb(grey, canvas.replace(grey.size, 3));
  }
};

}  // namespace

StepPtr rgb() { return std::make_shared<Rgb>(); }

}  // namespace pyshard::image::steps
