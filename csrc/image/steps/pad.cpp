#include <cstring>

#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class Pad final : public Step {
 public:
  Pad(Padding padding, Colour fill, PadMode mode) : padding_(padding), fill_(fill), mode_(mode) {}

  Shape shape_after(Shape before) const override {
    if (before.size) before.size = padding_.around(*before.size);
    return before;
  }

  Motion motion() const override { return only_if(padding_ != Padding(), Motion::kPad); }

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
  canvas.geometry().moves.emplace_back(moves::Pad{padding, fill, mode});
  const Pixels in = canvas.pixels();
  const auto [height, width] = in.size;
  const Pixels out = canvas.replace(padding.around(in.size), in.channels);
  for (int y = 0; y < out.size.height; ++y) {
    const int from_y = padded_source(y - padding.top, height, mode);
    for (int x = 0; x < out.size.width;) {
      const int from_x = from_y < 0 ? -1 : padded_source(x - padding.left, width, mode);
      const int count = from_x >= 0 && x == padding.left ? width : 1;
      std::memcpy(out.at(y, x), from_x < 0 ? fill.data() : in.at(from_y, from_x),
                  size_t{1} * count * in.channels);
      x += count;
    }
  }
}

}  // namespace pyshard::image::steps
