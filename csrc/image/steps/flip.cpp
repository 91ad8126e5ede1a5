#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class RandomHorizontalFlip final : public Step {
 public:
  explicit RandomHorizontalFlip(double probability) : probability_(probability) {}

  bool draws() const override { return true; }

  void apply(Canvas& canvas, Random& random) const override {
    if (random.uniform() < probability_) canvas.flip();
  }

 private:
  double probability_;
};

}  // namespace

StepPtr random_horizontal_flip(double probability) {
  return std::make_shared<RandomHorizontalFlip>(probability);
}

}  // namespace pyshard::image::steps
