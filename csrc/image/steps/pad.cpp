#include <algorithm>
#include <cstring>

#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

Size padded(Size size, Padding by) {
  return {by.top + size.height + by.bottom, by.left + size.width + by.right};
}

// The pixel that is shown at `i`, which may lie outside [0, size); -1 for the fill colour.
int source_of(int i, int size, PadMode mode) {
  if (i >= 0 && i < size) return i;
  if (mode == PadMode::kConstant) return -1;
  if (mode == PadMode::kEdge || size == 1) return std::clamp(i, 0, size - 1);
  const int repeats_edge = mode == PadMode::kSymmetric ? 1 : 0;
  const int period = 2 * (size - 1 + repeats_edge);
  const int phase = (i % period + period) % period;
  return phase < size ? phase : period - phase - repeats_edge;
}

class Pad final : public Step {
 public:
  Pad(Padding padding, Colour fill, PadMode mode) : padding_(padding), fill_(fill), mode_(mode) {}

  Shape shape_after(Shape before) const override {
    if (before.size) before.size = padded(*before.size, padding_);
    return before;
  }

  void apply(Canvas& canvas, Random& /*random*/) const override {
    pad(canvas, padding_, fill_, mode_);
  }

 private:
  Padding padding_;
  Colour fill_;
  PadMode mode_;
};

}  // namespace

StepPtr padding(Padding padding, Colour fill, PadMode mode) {
  return std::make_shared<Pad>(padding, fill, mode);
}

void pad(Canvas& canvas, Padding padding, Colour fill, PadMode mode) {
  if (padding == Padding()) return;
  const Pixels in = canvas.pixels();
  const auto [height, width] = in.size;
  const Pixels out = canvas.replace(padded(in.size, padding), in.channels);
  for (int y = 0; y < out.size.height; ++y) {
    const int from_y = source_of(y - padding.top, height, mode);
    for (int x = 0; x < out.size.width;) {
      const int from_x = from_y < 0 ? -1 : source_of(x - padding.left, width, mode);
      const int count = from_x >= 0 && x == padding.left ? width : 1;
      std::memcpy(out.at(y, x), from_x < 0 ? fill.data() : in.at(from_y, from_x),
                  size_t{1} * count * in.channels);
      x += count;
    }
  }
}

}  // namespace pyshard::image::steps
