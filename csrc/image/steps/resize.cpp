#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <utility>

#include "base/error.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class Resize final : public Step {
 public:
  // `fixed` is what `target` gives, if that is the same for every image.
  Resize(std::function<Size(Size)> target, std::optional<Size> fixed, Interpolation interpolation,
         PassOrder pass_order)
      : target_(std::move(target)),
        fixed_(fixed),
        interpolation_(interpolation),
        pass_order_(pass_order) {}

  Shape shape_after(Shape before) const override {
    return {before.size ? target_(*before.size) : fixed_, before.channels};
  }

  bool defers(const Canvas& canvas) const override { return canvas.defers_resize(); }

  void apply(Canvas& canvas, Random& /*random*/) const override {
    canvas.resize(target_(canvas.size()), interpolation_, pass_order_);
  }

 private:
  std::function<Size(Size)> target_;
  std::optional<Size> fixed_;
  Interpolation interpolation_;
  PassOrder pass_order_;
};

int checked_side(double side) {
  if (side > std::numeric_limits<int>::max()) {
    throw DataError("the image is too elongated to resize with its aspect kept");
  }
  return std::max(static_cast<int>(side), 1);
}

}  // namespace

Size short_side_size(Size size, int side, std::optional<int> max_size) {
  int64_t shorter = side;
  int64_t longer = shorter * std::max(size.height, size.width) / std::min(size.height, size.width);
  if (max_size && longer > *max_size) {
    shorter = *max_size * shorter / longer;
    longer = *max_size;
  }
  const Size tall{checked_side(static_cast<double>(longer)),
                  checked_side(static_cast<double>(shorter))};
  return size.width <= size.height ? tall : Size{tall.width, tall.height};
}

StepPtr resize(Size size, Interpolation interpolation, PassOrder pass_order) {
  return std::make_shared<Resize>([size](Size) { return size; }, size, interpolation, pass_order);
}

StepPtr resize_short_side(int side, std::optional<int> max_size, Interpolation interpolation,
                          PassOrder pass_order) {
  const auto target = [=](Size size) { return short_side_size(size, side, max_size); };
  return std::make_shared<Resize>(target, std::nullopt, interpolation, pass_order);
}

StepPtr resize_to_cover(Size frame, Interpolation interpolation, PassOrder pass_order) {
  const auto target = [frame](Size size) {
    const double ratio = std::min(1.0 * size.height / frame.height, 1.0 * size.width / frame.width);
    return Size{checked_side(std::nearbyint(size.height / ratio)),
                checked_side(std::nearbyint(size.width / ratio))};
  };
  return std::make_shared<Resize>(target, std::nullopt, interpolation, pass_order);
}

}  // namespace pyshard::image::steps
