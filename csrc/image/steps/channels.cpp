#include <algorithm>

#include "image/ops/adjust.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

void repeat_floats(const Pixels& grey, const Pixels& rgb) {
  for (int y = 0; y < grey.size.height; ++y) {
    const auto* in = reinterpret_cast<const float*>(grey.row(y));
    auto* out = reinterpret_cast<float*>(rgb.row(y));
    for (int x = 0; x < grey.size.width; ++x) out = std::fill_n(out, 3, in[x]);
  }
}

class Channels final : public Step {
 public:
  // With an arithmetic for it, the image goes through grey.
  Channels(int channels, std::optional<Arithmetic> grey) : channels_(channels), grey_(grey) {}

  Shape shape_after(Shape before) const override { return {before.size, channels_}; }

  void apply(Canvas& canvas, Random& /*random*/) const override {
    if (canvas.channels() == 3 && grey_) {
      const Pixels colour = canvas.pixels();
      make_grey(colour, *grey_, canvas.replace(colour.size, channels_));
    } else if (canvas.channels() != channels_) {
      const Pixels grey = canvas.pixels();
      const Pixels rgb = canvas.replace(grey.size, 3 * grey.channels);
      grey.holds_floats() ? repeat_floats(grey, rgb) : grey_to_rgb(grey, rgb);
    }
  }

 private:
  int channels_;
  std::optional<Arithmetic> grey_;
};

class RandomChannelOrder final : public Step {
 public:
  bool draws() const override { return true; }

  void apply(Canvas& canvas, Random& random) const override {
    if (canvas.channels() != 3) return;
    std::array order{0, 1, 2};
    for (int i = 2; i > 0; --i) std::swap(order[i], order[random.below(i + 1)]);
    const Pixels pixels = canvas.pixels();
    for (int y = 0; y < pixels.size.height; ++y) {
      uint8_t* pixel = pixels.row(y);
      for (int x = 0; x < pixels.size.width; ++x) {
        const std::array moved{pixel[order[0]], pixel[order[1]], pixel[order[2]]};
        pixel = std::ranges::copy(moved, pixel).out;
      }
    }
  }
};

}  // namespace

StepPtr random_channel_order() { return std::make_shared<RandomChannelOrder>(); }

StepPtr rgb() { return std::make_shared<Channels>(3, std::nullopt); }

StepPtr grayscale(int channels, Arithmetic arithmetic) {
  return std::make_shared<Channels>(channels, arithmetic);
}

}  // namespace pyshard::image::steps
