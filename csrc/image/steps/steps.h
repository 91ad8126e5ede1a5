// The native steps of an image transform. Each has the meaning, and takes the arguments, of
// torchvision's step of the same name; the Python layer has checked them.
#pragma once

#include <array>
#include <memory>
#include <optional>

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
  virtual void apply(Canvas& canvas, Random& random) const = 0;
};

using StepPtr = std::shared_ptr<Step>;
using Range = std::array<double, 2>;

enum class PadMode : uint8_t { kConstant, kEdge, kReflect, kSymmetric };

struct Padding {
  int left = 0;
  int top = 0;
  int right = 0;
  int bottom = 0;
};

namespace steps {

StepPtr resize(Size size, Interpolation interpolation, PassOrder pass_order);
StepPtr resize_short_side(int side, std::optional<int> max_size, Interpolation interpolation,
                          PassOrder pass_order);
StepPtr center_crop(Size size);
StepPtr random_crop(Size size, Padding padding, bool pad_if_needed, Colour fill, PadMode mode);
StepPtr random_resized_crop(Size size, Range scale, Range ratio, Interpolation interpolation,
                            PassOrder pass_order);
StepPtr random_horizontal_flip(double probability);
StepPtr rgb();

// Parts of the above, which other steps and the Python versions of these share.
Size short_side_size(Size size, int side, std::optional<int> max_size);
Rect draw_resized_crop(Size size, Range scale, Range ratio, Random& random);
void pad(Canvas& canvas, Padding padding, Colour fill, PadMode mode);

}  // namespace steps
}  // namespace pyshard::image
