#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class Channels final : public Step {
 public:
  Channels(bool through_grey, int channels) : through_grey_(through_grey), channels_(channels) {}

  Shape shape_after(Shape before) const override { return {before.size, channels_}; }

  void apply(Canvas& canvas, Random& /*random*/) const override {
    if (through_grey_ && canvas.channels() == 3) canvas.adopt(rgb_to_grey(canvas.pixels()));
    if (canvas.channels() == channels_) return;
    const Pixels grey = canvas.pixels();
    grey_to_rgb(grey, canvas.replace(grey.size, 3));
  }

 private:
  bool through_grey_;
  int channels_;
};

}  // namespace

StepPtr rgb() { return std::make_shared<Channels>(false, 3); }
StepPtr grayscale(int channels) { return std::make_shared<Channels>(true, channels); }

}  // namespace pyshard::image::steps
