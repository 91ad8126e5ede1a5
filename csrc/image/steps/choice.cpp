// Steps that choose between lists of other steps.
#include <utility>

#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class Either final : public Step {
 public:
  Either(double probability, Steps first, Steps second)
      : probability_(probability), first_(std::move(first)), second_(std::move(second)) {}

  // The Python layer sees to it that both give the same channels.
  Shape shape_after(Shape before) const override {
    const Shape first = shape_after_all(first_, before);
    const Shape second = shape_after_all(second_, before);
    return {first.size == second.size ? first.size : std::nullopt, first.channels};
  }

  bool draws() const override { return true; }

  void apply(Canvas& canvas, Random& random) const override {
    for (const StepPtr& step : random.uniform() < probability_ ? first_ : second_) {
      step->apply(canvas, random);
    }
  }

 private:
  double probability_;
  Steps first_;
  Steps second_;
};

}  // namespace

StepPtr either(double probability, Steps first, Steps second) {
  return std::make_shared<Either>(probability, std::move(first), std::move(second));
}

}  // namespace pyshard::image::steps
