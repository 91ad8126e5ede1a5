// The native steps of an image transform. Those with the name of one of torchvision's have its
// meaning and arguments. The Python layer has checked the arguments, and builds the automatic
// augmentations from `operation`, `choose` and `either`.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "base/hash.h"
#include "image/canvas.h"
#include "image/ops/warp.h"

namespace pyshard::image {

// What is known of every image at one point in a transform.
struct Shape {
  std::optional<Size> size;
  int channels;
};

// The ways in which a step may move pixels, as bit flags.
enum class Motion : uint8_t {
  kNone = 0,
  kResize = 1,
  kCrop = 2,
  kPad = 4,
  kMirror = 8,    // Left to right.
  kWarp = 16,     // Any other move, including a vertical flip.
  kRandom = 32,   // The move depends on a random draw.
  kUnknown = 64,  // Only for steps that run in Python.
};

constexpr Motion operator|(Motion a, Motion b) {
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): flags combine freely.
  return static_cast<Motion>(static_cast<uint8_t>(a) | static_cast<uint8_t>(b));
}

constexpr Motion only_if(bool condition, Motion motion) {
  return condition ? motion : Motion::kNone;
}

// Immutable, so that all threads can share it.
class Step {
 public:
  virtual ~Step() = default;

  virtual Shape shape_after(Shape before) const { return before; }
  // Only steps that draw are counted when they are given their seeds, so adding another step
  // to a transform does not change its crops.
  virtual bool draws() const { return false; }
  // Must cover every move that `apply` can record in the canvas's geometry.
  virtual Motion motion() const { return Motion::kNone; }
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

inline Motion motion_of_all(const Steps& steps) {
  Motion motion = Motion::kNone;
  for (const StepPtr& step : steps) motion = motion | step->motion();
  return motion;
}

// What the automatic augmentations draw from. Each takes one number.
enum class Operation : uint8_t {
  kIdentity,
  kShearX,
  kShearY,
  kShiftX,  // In pixels, to the left.
  kShiftY,
  kRotate,
  kBrightness,
  kSaturation,
  kContrast,
  kSharpness,
  kPosterize,
  kSolarize,
  kLiftShadows,
  kAutoContrast,
  kEqualize,
  kBlur,  // Pillow's.
};

// How an operation's number is drawn. The members apply in their order.
struct Amount {
  std::vector<double> levels;  // One is picked.
  double deviation;            // Of a normal draw about it. Infinite: a uniform draw up to it.
  double most_level;
  double slope;  // The level is multiplied by this,
  bool by_side;  // and by the side along which a shift goes.
  bool whole;    // Truncated.
  bool either_sign;
  double base;  // Added.
  Range limits;
  std::optional<double> from;  // A uniform draw between this and the result so far.
};

// How AugMix joins its chains.
enum class Mixing : uint8_t { kTorchvision, kTimm, kTimmBlended };
// Where a crop lies. Halves round to even, as in Python, or down.
enum class Placement : uint8_t { kCentre, kCentreDown, kRandom };
enum class ErasedWith : uint8_t { kZeros, kRandomColour, kNoise };

struct Resizing {
  Interpolation interpolation;
  ResizeRule rule;
};

// With that probability, a factor from the range. With `of_area`, it is that of the area and not of
// the sides, and an aspect is drawn log-uniformly.
struct Jitter {
  double probability;
  Range range;
  bool of_area;
};

namespace steps {

StepPtr resize(Size size, Resizing how);
// Without a `side`, the long side becomes `max_size`.
StepPtr resize_short_side(std::optional<int> side, std::optional<int> max_size, Resizing how);
// To the same aspect, so as to cover `frame` if `longest` is 0, and to fit into it if that is 1.
StepPtr resize_keep_ratio(Size frame, double longest, Jitter scale, Jitter aspect, Resizing how);
// To the largest size of about the same aspect that has at most `count` whole patches.
StepPtr resize_to_patches(Size patch, int count, Resizing how);
// To the nearest whole patches, or else to between `least` and `most` of them.
StepPtr resize_to_patch_range(int patch, int least, int most, Resizing how);
// To cover the nearest of the shapes, and then a crop to that.
StepPtr resize_to_bucket(std::vector<Size> shapes, Placement placement, Resizing how);
StepPtr scale_jitter(Size frame, Range scale, Resizing how);
StepPtr random_shortest_size(std::vector<int> sides, std::optional<int> max_size, Resizing how);

// The rectangle must lie inside the image.
StepPtr crop(Rect rect);
// Pads where the image is smaller. A `fill` that is not 8-bit levels turns the pixels into floats.
StepPtr crop_or_pad(Size size, Placement placement, Values fill, PadMode mode);
StepPtr trim(int border);
StepPtr random_crop(Size size, Padding padding, bool pad_if_needed, Values fill, PadMode mode);
StepPtr random_resized_crop(Size size, Range scale, Range ratio, Resizing how);
// The crop of that step alone, with a `ratio` that is relative to the image's own.
StepPtr random_area_crop(Range scale, Range ratio);
StepPtr random_horizontal_flip(double probability);
StepPtr random_vertical_flip(double probability);
// Flips and rotates as for that EXIF orientation.
StepPtr orient(int orientation);
StepPtr padding(Padding padding, Values fill, PadMode mode);
StepPtr random_zoom_out(Range sides, Values fill);

StepPtr random_rotation(Range degrees, bool expand, std::optional<Point> centre, Style style);
StepPtr random_affine(Range degrees, Point translate, Range scale, std::array<Range, 2> shear,
                      std::optional<Point> centre, Style style);
StepPtr random_perspective(double distortion, Style style);

StepPtr rgb();
StepPtr random_channel_order();
StepPtr grayscale(int channels, Arithmetic arithmetic);
// Brightness, contrast, saturation and hue.
StepPtr color_jitter(const std::array<std::optional<Range>, 4>& ranges, Arithmetic arithmetic);
StepPtr gaussian_blur(Size kernel, Range sigma);
StepPtr operation(Operation operation, Amount amount, Style style);
// An operation by a fixed amount, which draws nothing.
StepPtr fixed_operation(Operation operation, double amount, Style style);
// Mixes the image with `width` results of the `chain`, which must keep its shape.
StepPtr aug_mix(StepPtr chain, int width, double alpha, Mixing mixing);

// Without `values`, it erases with noise. With `in_pixels` they are levels, and any step may
// follow.
StepPtr random_erasing(Range scale, Range ratio, const std::optional<Values>& values,
                       bool in_pixels);
// timm's: several rectangles, which share the area.
StepPtr erase_several(Range scale, Range ratio, std::array<int, 2> count, ErasedWith with);

// With that probability the `first` steps, and otherwise the `second`.
StepPtr either(double probability, Steps first, Steps second);
// Applies a number of the `options` that is within `count`. No `weights` means equal ones.
StepPtr choose(std::vector<Steps> options, std::vector<double> weights, std::array<int, 2> count,
               bool may_repeat);

// Parts of the above, which other steps and the Python versions of these share.
Size truncated(double height, double width);  // Throws DataError if it is too large.
// Finds the nearest aspect ratio by its logarithm; the first wins a tie. Among the shapes with that
// ratio, returns the largest that needs no upscaling, or else the smallest.
Size nearest_shape(Size size, const std::vector<Size>& shapes);
Size covering_size(Size size, Size shape);
Size short_side_size(Size size, std::optional<int> side, std::optional<int> max_size);
Rect draw_resized_crop(Size size, Range scale, Range ratio, Random& random);
Rect draw_erased(Size size, Range scale, Range ratio, Random& random);  // May be empty.
void pad(Canvas& canvas, Padding padding, Values fill, PadMode mode);
void warp(Canvas& canvas, const Matrix& matrix, Size size, const Style& style);

// From count[0] to count[1]. It draws nothing if they are equal.
inline int draw_count(std::array<int, 2> count, Random& random) {
  return count[0] + (count[0] == count[1] ? 0 : random.below(count[1] - count[0] + 1));
}

}  // namespace steps
}  // namespace pyshard::image
