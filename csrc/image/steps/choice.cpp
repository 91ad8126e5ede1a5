// Steps that choose between lists of other steps.
#include <numeric>
#include <stdexcept>
#include <utility>

#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

Motion at_random(Motion motion) {
  return motion | only_if(motion != Motion::kNone, Motion::kRandom);
}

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

  Motion motion() const override {
    if (probability_ <= 0) return motion_of_all(second_);
    if (probability_ >= 1) return motion_of_all(first_);
    return at_random(motion_of_all(first_) | motion_of_all(second_));
  }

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

class Choose final : public Step {
 public:
  Choose(std::vector<Steps> options, std::vector<double> weights, std::array<int, 2> count,
         bool may_repeat)
      : options_(std::move(options)),
        weights_(std::move(weights)),
        count_(count),
        may_repeat_(may_repeat) {}

  // The size is known if all options agree on it, each time.
  Shape shape_after(Shape shape) const override {
    for (int i = 0; i < count_[1]; ++i) {
      Shape after = shape_after_all(options_.front(), shape);
      for (const Steps& option : options_) {
        if (shape_after_all(option, shape).size != after.size) after.size.reset();
      }
      if (after.size == shape.size) return after;
      if (i >= count_[0]) after.size.reset();
      shape = after;
    }
    return shape;
  }

  bool draws() const override { return true; }

  Motion motion() const override {
    Motion motion = Motion::kNone;
    for (const Steps& option : options_) motion = motion | motion_of_all(option);
    return only_if(count_[1] > 0, at_random(motion));
  }

  void apply(Canvas& canvas, Random& random) const override {
    std::vector<double> weights = weights_;
    if (weights.empty() && !may_repeat_) weights.assign(options_.size(), 1);
    for (int left = draw_count(count_, random); left > 0; --left) {
      const size_t chosen = weights.empty() ? random.below(static_cast<int>(options_.size()))
                                            : draw_weighted(weights, random);
      if (!may_repeat_) weights[chosen] = 0;
      for (const StepPtr& step : options_[chosen]) step->apply(canvas, random);
    }
  }

 private:
  static size_t draw_weighted(const std::vector<double>& weights, Random& random) {
    double left = random.uniform() * std::accumulate(weights.begin(), weights.end(), 0.0);
    size_t chosen = 0;
    for (size_t i = 0; i < weights.size() && left >= 0; ++i) {
      if (weights[i] > 0) chosen = i;
      left -= weights[i];
    }
    return chosen;
  }

  std::vector<Steps> options_;
  std::vector<double> weights_;
  std::array<int, 2> count_;
  bool may_repeat_;
};

}  // namespace

StepPtr choose(std::vector<Steps> options, std::vector<double> weights, std::array<int, 2> count,
               bool may_repeat) {
  if (options.empty() || (!weights.empty() && weights.size() != options.size())) {
    throw std::invalid_argument("a choice needs options, and a weight for each");
  }
  return std::make_shared<Choose>(std::move(options), std::move(weights), count, may_repeat);
}

StepPtr either(double probability, Steps first, Steps second) {
  return std::make_shared<Either>(probability, std::move(first), std::move(second));
}

}  // namespace pyshard::image::steps
