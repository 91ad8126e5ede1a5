#include "image/ops/adjust.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class Solarize final : public Step {
 public:
  explicit Solarize(double threshold) : threshold_(threshold) {}

  void apply(Canvas& canvas, Random& /*random*/) const override {
    image::solarize(canvas.pixels(), threshold_);
  }

 private:
  double threshold_;
};

}  // namespace

StepPtr solarize(double threshold) { return std::make_shared<Solarize>(threshold); }

}  // namespace pyshard::image::steps
