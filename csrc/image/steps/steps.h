// The native steps of an image transform. Each has the meaning, and takes the arguments, of
// torchvision's step of the same name; the Python layer has checked them.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "base/hash.h"
#include "image/canvas.h"

namespace pyshard::image {

// What is known of every image at one point in a transform.
struct Shape {
  std::optional<Size> size;
  int channels;
};

// Immutable, so that all threads can share it.
class Step {
 public:
  virtual ~Step() = default;

  virtual Shape shape_after(Shape before) const { return before; }
  // Only steps that draw are counted when they are given their seeds, so adding another step
  // to a transform does not change its crops.
  virtual bool draws() const { return false; }
  // Whether `apply` would now only note what to do, and ask for no pixels.
  virtual bool defers(const Canvas& /*canvas*/) const { return false; }
  virtual void apply(Canvas& canvas, Random& random) const = 0;
};

using StepPtr = std::shared_ptr<Step>;
using Steps = std::vector<StepPtr>;
using Range = std::array<double, 2>;

inline Shape shape_after_all(const Steps& steps, Shape shape) {
  for (const StepPtr& step : steps) shape = step->shape_after(shape);
  return shape;
}

enum class PadMode : uint8_t { kConstant, kEdge, kReflect, kSymmetric };

struct Padding {
  int left = 0;
  int top = 0;
  int right = 0;
  int bottom = 0;

  bool operator==(const Padding&) const = default;
};

// How strong each operation of an automatic augmentation is, in one of its bins.
struct Magnitudes {
  double shear;
  double shift_pixels;
  double shift_share;  // Of the image's side.
  double degrees;
  double enhance;
  int bits;
  double threshold;
};

namespace steps {

StepPtr resize(Size size, Interpolation interpolation, PassOrder pass_order);
StepPtr resize_short_side(int side, std::optional<int> max_size, Interpolation interpolation,
                          PassOrder pass_order);
// To the smallest size of the same aspect that covers `frame`.
StepPtr resize_to_cover(Size frame, Interpolation interpolation, PassOrder pass_order);
StepPtr center_crop(Size size);
StepPtr random_crop(Size size, Padding padding, bool pad_if_needed, Colour fill, PadMode mode);
StepPtr random_resized_crop(Size size, Range scale, Range ratio, Interpolation interpolation,
                            PassOrder pass_order);
StepPtr random_horizontal_flip(double probability);
StepPtr random_vertical_flip(double probability);
StepPtr padding(Padding padding, Colour fill, PadMode mode);
StepPtr rgb();
StepPtr grayscale(int channels);
// Brightness, contrast, saturation and hue.
StepPtr color_jitter(const std::array<std::optional<Range>, 4>& ranges);
StepPtr gaussian_blur(Size kernel, Range sigma);
StepPtr solarize(double threshold);
// Without `values`, it erases with noise.
StepPtr random_erasing(Range scale, Range ratio, const std::optional<Values>& values);
// `count` times, one of torchvision's fourteen operations, in one of the `bins`.
StepPtr auto_augment(int count, std::vector<Magnitudes> bins, bool bilinear, Colour fill);
// With that probability the `first` steps, and otherwise the `second`.
StepPtr either(double probability, Steps first, Steps second);

// Parts of the above, which other steps and the Python versions of these share.
Size short_side_size(Size size, int side, std::optional<int> max_size);
Rect draw_resized_crop(Size size, Range scale, Range ratio, Random& random);
Rect draw_erased(Size size, Range scale, Range ratio, Random& random);  // May be empty.
void pad(Canvas& canvas, Padding padding, Colour fill, PadMode mode);

}  // namespace steps
}  // namespace pyshard::image
