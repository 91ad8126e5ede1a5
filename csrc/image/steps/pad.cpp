#include <algorithm>
#include <cmath>
#include <cstring>

#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class Pad final : public Step {
 public:
  Pad(Padding padding, Values fill, PadMode mode) : padding_(padding), fill_(fill), mode_(mode) {}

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
  Values fill_;
  PadMode mode_;
};

class RandomZoomOut final : public Step {
 public:
  RandomZoomOut(Range sides, Values fill) : sides_(sides), fill_(fill) {}

  Shape shape_after(Shape before) const override { return {std::nullopt, before.channels}; }

  bool draws() const override { return true; }

  Motion motion() const override { return Motion::kPad | Motion::kRandom; }

  void apply(Canvas& canvas, Random& random) const override {
    const Size size = canvas.size();
    const double zoom = random.uniform(sides_[0], sides_[1]);
    const Size grown = truncated(size.height * zoom, size.width * zoom);
    const int columns = grown.width - size.width;
    const int rows = grown.height - size.height;
    const int left = static_cast<int>(columns * random.uniform());
    const int top = static_cast<int>(rows * random.uniform());
    pad(canvas, {left, top, columns - left, rows - top}, fill_, PadMode::kConstant);
  }

 private:
  Range sides_;
  Values fill_;
};

Pixels float_pixels(Canvas& canvas) {
  const Pixels in = canvas.pixels();
  if (in.holds_floats()) return in;
  const Pixels out = canvas.replace(in.size, in.channels * Pixels::kFloatBytes);
  for (int y = 0; y < in.size.height; ++y) {
    std::copy_n(in.row(y), in.row_bytes(), reinterpret_cast<float*>(out.row(y)));
  }
  return out;
}

}  // namespace

StepPtr padding(Padding padding, Values fill, PadMode mode) {
  return std::make_shared<Pad>(padding, fill, mode);
}

StepPtr random_zoom_out(Range sides, Values fill) {
  return std::make_shared<RandomZoomOut>(sides, fill);
}

void pad(Canvas& canvas, Padding padding, Values fill, PadMode mode) {
  if (padding == Padding()) return;
  Colour levels{};
  std::ranges::transform(fill, levels.begin(), [](float value) {
    return static_cast<uint8_t>(std::nearbyint(std::clamp(value, 0.0F, 255.0F)));
  });
  canvas.geometry().moves.emplace_back(moves::Pad{padding, levels, mode});
  const bool needs_floats = mode == PadMode::kConstant && as_values(levels) != fill;
  const Pixels in = needs_floats ? float_pixels(canvas) : canvas.pixels();
  const void* filler = in.holds_floats() ? static_cast<const void*>(fill.data()) : levels.data();
  const auto [height, width] = in.size;
  const Pixels out = canvas.replace(padding.around(in.size), in.channels);
  for (int y = 0; y < out.size.height; ++y) {
    const int from_y = padded_source(y - padding.top, height, mode);
    for (int x = 0; x < out.size.width;) {
      const int from_x = from_y < 0 ? -1 : padded_source(x - padding.left, width, mode);
      const int count = from_x >= 0 && x == padding.left ? width : 1;
      std::memcpy(out.at(y, x), from_x < 0 ? filler : in.at(from_y, from_x),
                  size_t{1} * count * in.channels);
      x += count;
    }
  }
}

}  // namespace pyshard::image::steps
