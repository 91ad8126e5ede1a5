#include <utility>

#include "image/ops/adjust.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class ColorJitter final : public Step {
 public:
  ColorJitter(const std::array<std::optional<Range>, 4>& ranges, Arithmetic arithmetic)
      : ranges_(ranges), arithmetic_(arithmetic) {}

  bool draws() const override { return true; }

  void apply(Canvas& canvas, Random& random) const override {
    static constexpr std::array kChanges{adjust_brightness, adjust_contrast, adjust_saturation,
                                         shift_hue};
    std::array order{0, 1, 2, 3};
    for (int i = 3; i > 0; --i) std::swap(order[i], order[random.below(i + 1)]);
    for (const int which : order) {
      if (const auto& range = ranges_[which]) {
        kChanges[which](canvas.pixels(), random.uniform((*range)[0], (*range)[1]), arithmetic_);
      }
    }
  }

 private:
  std::array<std::optional<Range>, 4> ranges_;
  Arithmetic arithmetic_;
};

}  // namespace

StepPtr color_jitter(const std::array<std::optional<Range>, 4>& ranges, Arithmetic arithmetic) {
  return std::make_shared<ColorJitter>(ranges, arithmetic);
}

}  // namespace pyshard::image::steps
