#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <utility>

#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class ResizeToBucket final : public Step {
 public:
  ResizeToBucket(std::vector<Size> shapes, Placement placement, Resizing how)
      : shapes_(std::move(shapes)), placement_(placement), how_(how) {}

  Shape shape_after(Shape before) const override {
    if (before.size) return {nearest_shape(*before.size, shapes_), before.channels};
    return {shapes_.size() == 1 ? std::optional(shapes_[0]) : std::nullopt, before.channels};
  }

  bool draws() const override { return placement_ == Placement::kRandom; }
  bool defers(const Canvas& canvas) const override { return canvas.defers_resize(); }

  Motion motion() const override {
    return Motion::kResize | Motion::kCrop | only_if(draws(), Motion::kRandom);
  }

  void apply(Canvas& canvas, Random& random) const override {
    const Size shape = nearest_shape(canvas.size(), shapes_);
    canvas.resize(covering_size(canvas.size(), shape), how_.interpolation, how_.rule);
    crop_or_pad(shape, placement_, {}, PadMode::kConstant)->apply(canvas, random);
  }

 private:
  std::vector<Size> shapes_;
  Placement placement_;
  Resizing how_;
};

bool fits_in(Size shape, Size size) {
  return shape.height <= size.height && shape.width <= size.width;
}

}  // namespace

Size nearest_shape(Size size, const std::vector<Size>& shapes) {
  if (shapes.empty()) throw std::invalid_argument("there are no shapes");
  const Size nearest = std::ranges::min(shapes, {}, [size](Size shape) {
    const double a = 1.0 * size.width * shape.height;
    const double b = 1.0 * size.height * shape.width;
    return std::max(a, b) / std::min(a, b);
  });
  // Shapes of one ratio differ only in scale, so their heights stand for their areas.
  Size chosen = nearest;
  for (const Size shape : shapes) {
    if (int64_t{shape.height} * nearest.width != int64_t{shape.width} * nearest.height) continue;
    const bool is_larger = shape.height > chosen.height;
    if (is_larger ? fits_in(shape, size) : !fits_in(chosen, size)) chosen = shape;
  }
  return chosen;
}

Size covering_size(Size size, Size shape) {
  const double zoom = std::max(1.0 * shape.height / size.height, 1.0 * shape.width / size.width);
  return truncated(std::nearbyint(size.height * zoom), std::nearbyint(size.width * zoom));
}

StepPtr resize_to_bucket(std::vector<Size> shapes, Placement placement, Resizing how) {
  return std::make_shared<ResizeToBucket>(std::move(shapes), placement, how);
}

}  // namespace pyshard::image::steps
