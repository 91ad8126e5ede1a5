// Rotations, affine maps and perspectives.
#include <cmath>
#include <cstdint>
#include <limits>

#include "base/error.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

// torchvision draws in single precision.
double draw(Range range, Random& random) {
  return static_cast<float>(random.uniform(range[0], range[1]));
}

class RandomRotation final : public Step {
 public:
  RandomRotation(Range degrees, bool expand, std::optional<Point> centre, const Style& style)
      : degrees_(degrees), expand_(expand), centre_(centre), style_(style) {}

  Shape shape_after(Shape before) const override {
    return {expand_ ? std::nullopt : before.size, before.channels};
  }
  bool draws() const override { return true; }

  Motion motion() const override {
    return Motion::kWarp | only_if(expand_, Motion::kPad) |
           only_if(degrees_[0] != degrees_[1], Motion::kRandom);
  }

  void apply(Canvas& canvas, Random& random) const override {
    const Size size = canvas.size();
    const Matrix turn = rotation(draw(degrees_, random), centre_.value_or(centre_of(size)));
    if (!expand_) return warp(canvas, turn, size, style_);
    // All but v1 on tensors transpose for a quarter turn, and so never add a line.
    const bool transposes = turn[0] == 0 && !centre_ && style_.arithmetic != Arithmetic::kTorchV1;
    const Size whole =
        transposes ? Size{size.width, size.height} : expanded(turn, size, style_.arithmetic);
    warp(canvas, recentred(turn, size, whole), whole, style_);
  }

 private:
  Range degrees_;
  bool expand_;
  std::optional<Point> centre_;
  Style style_;
};

class RandomAffine final : public Step {
 public:
  RandomAffine(Range degrees, Point translate, Range scale, std::array<Range, 2> shear,
               std::optional<Point> centre, const Style& style)
      : degrees_(degrees),
        translate_(translate),
        scale_(scale),
        shear_(shear),
        centre_(centre),
        style_(style) {}

  bool draws() const override { return true; }

  Motion motion() const override { return Motion::kWarp | Motion::kRandom; }

  void apply(Canvas& canvas, Random& random) const override {
    const Size size = canvas.size();
    const auto up_to = [&](double most) { return std::nearbyint(draw({-most, most}, random)); };
    const double degrees = draw(degrees_, random);
    const Point shift{up_to(translate_[0] * size.width), up_to(translate_[1] * size.height)};
    const double scale = draw(scale_, random);
    const Point shear{draw(shear_[0], random), draw(shear_[1], random)};
    const Point centre = centre_.value_or(centre_of(size));
    warp(canvas, affinity(centre, degrees, shift, scale, shear), size, style_);
  }

 private:
  Range degrees_;
  Point translate_;
  Range scale_;
  std::array<Range, 2> shear_;
  std::optional<Point> centre_;
  Style style_;
};

class RandomPerspective final : public Step {
 public:
  RandomPerspective(double distortion, const Style& style)
      : distortion_(distortion), style_(style) {}

  bool draws() const override { return true; }

  Motion motion() const override { return Motion::kWarp | Motion::kRandom; }

  void apply(Canvas& canvas, Random& random) const override {
    const Size size = canvas.size();
    const auto inwards = [&](double edge, int side) {
      const int half = side / 2;
      const int by = random.below(static_cast<int>(distortion_ * half) + 1);
      return edge == 0 ? by : edge - by;
    };
    const double right = size.width - 1;
    const double bottom = size.height - 1;
    const Corners corners{{{0, 0}, {right, 0}, {right, bottom}, {0, bottom}}};
    Corners moved = corners;
    for (Point& corner : moved) {
      corner = {inwards(corner[0], size.width), inwards(corner[1], size.height)};
    }
    if (const auto matrix = homography(corners, moved)) warp(canvas, *matrix, size, style_);
  }

 private:
  double distortion_;
  Style style_;
};

}  // namespace

void warp(Canvas& canvas, const Matrix& matrix, Size size, const Style& style) {
  if (matrix == Matrix{1, 0, 0, 0, 1, 0} && size == canvas.size()) return;
  canvas.geometry().moves.emplace_back(moves::Warp{matrix, size, style});
  const Pixels in = canvas.pixels();
  if (in.stride * in.size.height > std::numeric_limits<uint32_t>::max()) {
    throw DataError("the image is too large to warp; resize it first");
  }
  const Pixels out = canvas.replace(size, in.channels);
  (style.arithmetic == Arithmetic::kPillow ? warp_as_pillow : warp_as_torch)(in, matrix, style,
                                                                             out);
}

StepPtr random_rotation(Range degrees, bool expand, std::optional<Point> centre, Style style) {
  return std::make_shared<RandomRotation>(degrees, expand, centre, style);
}

StepPtr random_affine(Range degrees, Point translate, Range scale, std::array<Range, 2> shear,
                      std::optional<Point> centre, Style style) {
  return std::make_shared<RandomAffine>(degrees, translate, scale, shear, centre, style);
}

StepPtr random_perspective(double distortion, Style style) {
  return std::make_shared<RandomPerspective>(distortion, style);
}

}  // namespace pyshard::image::steps
