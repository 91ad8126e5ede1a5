#include <algorithm>
#include <limits>

#include "base/error.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

struct Resize final : Step {
  std::optional<Size> exact;
  int side = 0;
  std::optional<int> max_size;
  Interpolation interpolation{};
  PassOrder pass_order{};

  Size target(Size size) const { return exact ? *exact : short_side_size(size, side, max_size); }

  Shape shape_after(Shape before) const override {
    return {before.size ? target(*before.size) : exact, before.channels};
  }

  void apply(Canvas& canvas, Random& /*random*/) const override {
    canvas.resize(target(canvas.size()), interpolation, pass_order);
  }
};

}  // namespace

Size short_side_size(Size size, int side, std::optional<int> max_size) {
  int64_t shorter = side;
  int64_t longer = shorter * std::max(size.height, size.width) / std::min(size.height, size.width);
  if (max_size && longer > *max_size) {
    shorter = std::max<int64_t>(*max_size * shorter / longer, 1);
    longer = *max_size;
  }
  if (longer > std::numeric_limits<int>::max()) {
    throw DataError("the image is too elongated to resize by its short side; set max_size");
  }
  const Size tall{static_cast<int>(longer), static_cast<int>(shorter)};
  return size.width <= size.height ? tall : Size{tall.width, tall.height};
}

StepPtr resize(Size size, Interpolation interpolation, PassOrder pass_order) {
  auto step = std::make_shared<Resize>();
  step->exact = size;
  step->interpolation = interpolation;
  step->pass_order = pass_order;
  return step;
}

StepPtr resize_short_side(int side, std::optional<int> max_size, Interpolation interpolation,
                          PassOrder pass_order) {
  auto step = std::make_shared<Resize>();
  step->side = side;
  step->max_size = max_size;
  step->interpolation = interpolation;
  step->pass_order = pass_order;
  return step;
}

}  // namespace pyshard::image::steps
