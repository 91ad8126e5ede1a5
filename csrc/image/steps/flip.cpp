#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class RandomFlip final : public Step {
 public:
  RandomFlip(double probability, bool vertical) : probability_(probability), vertical_(vertical) {}

  bool draws() const override { return true; }
  bool defers(const Canvas& /*canvas*/) const override { return true; }

  Motion motion() const override {
    if (probability_ == 0) return Motion::kNone;
    return (vertical_ ? Motion::kWarp : Motion::kMirror) |
           only_if(probability_ < 1, Motion::kRandom);
  }

  void apply(Canvas& canvas, Random& random) const override {
    if (random.uniform() >= probability_) return;
    vertical_ ? canvas.turn_over() : canvas.flip();
  }

 private:
  double probability_;
  bool vertical_;
};

class Orient final : public Step {
 public:
  explicit Orient(int orientation) : orientation_(orientation) {}

  Shape shape_after(Shape before) const override {
    if (before.size) before.size = orientation_.shown(*before.size);
    return before;
  }
  bool defers(const Canvas& /*canvas*/) const override { return !orientation_.transposed(); }

  Motion motion() const override { return Motion::kMirror | Motion::kWarp; }

  void apply(Canvas& canvas, Random& /*random*/) const override { canvas.orient(orientation_); }

 private:
  Orientation orientation_;
};

}  // namespace

StepPtr orient(int orientation) { return std::make_shared<Orient>(orientation); }

StepPtr random_horizontal_flip(double probability) {
  return std::make_shared<RandomFlip>(probability, false);
}

StepPtr random_vertical_flip(double probability) {
  return std::make_shared<RandomFlip>(probability, true);
}

}  // namespace pyshard::image::steps
