#include "image/pipeline.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

namespace pyshard::image {
namespace {

constexpr std::array kFilters{Interpolation::kNearest, Interpolation::kBilinear,
                              Interpolation::kBicubic, Interpolation::kLanczos};

double textbook_kernel(Interpolation interpolation, double x) {
  x = std::abs(x);
  if (interpolation == Interpolation::kBilinear) return x < 1 ? 1 - x : 0;
  if (interpolation == Interpolation::kBicubic) {
    if (x < 1) return 1.5 * x * x * x - 2.5 * x * x + 1;
    return x < 2 ? -0.5 * x * x * x + 2.5 * x * x - 4 * x + 2 : 0;
  }
  const double t = std::numbers::pi * x;
  if (x == 0) return 1;
  return x < 3 ? 3 * std::sin(t) * std::sin(t / 3) / (t * t) : 0;
}

Filter whole_filter(int from, int to, Interpolation interpolation) {
  Filter filter;
  filter.compute({from, 0, static_cast<float>(from), to, 0, to}, interpolation,
                 ResizeRule::kByAspect);
  return filter;
}

TEST_CASE("a filter has the textbook's weights") {
  Random random(1);
  for (int round = 0; round < 400; ++round) {
    CAPTURE(round);
    const auto interpolation = kFilters[round % 4];
    const int from = 1 + random.below(50);
    const int to = 1 + random.below(50);
    const double scale = 1.0 * from / to;
    const Filter filter = whole_filter(from, to, interpolation);
    for (int i = 0; i < to; ++i) {
      const Filter::Taps taps = filter.outputs[i];
      const int first = filter.in_first + taps.first;
      const auto distance = [&](int x) { return x + 0.5 - (i + 0.5) * scale; };
      if (interpolation == Interpolation::kNearest) {
        REQUIRE((taps.count == 1 && std::abs(distance(first)) <= 0.5 + 1e-9));
        continue;
      }
      const auto weight = [&](int x) {
        return textbook_kernel(interpolation, distance(x) / std::max(scale, 1.0));
      };
      double sum = 0;
      for (int x = 0; x < from; ++x) sum += weight(x);
      double worst = 0;
      for (int x = 0; x < from; ++x) {
        const bool read = x >= first && x < first + taps.count;
        const int actual = read ? filter.weights[taps.weights + x - first] : 0;
        worst = std::max(worst, std::abs(actual - weight(x) / sum * (1 << kWeightBits)));
      }
      REQUIRE(worst <= 0.501);
    }
  }
}

// The naive way: every operation makes a whole new image, one value at a time.
struct Picture {
  Size size;
  int channels;
  std::vector<uint8_t> levels;

  Picture(Size size, int channels, const std::function<int(int, int, int)>& level)
      : size(size), channels(channels), levels(size.area() * channels) {
    for (int i = 0; i < std::ssize(levels); ++i) {
      levels[i] = level(i / channels / size.width, i / channels % size.width, i % channels);
    }
  }

  int at(int y, int x, int c) const { return levels[(y * size.width + x) * channels + c]; }

  Picture crop(Rect r) const {
    return {r.size(), channels, [&](int y, int x, int c) { return at(r.top + y, r.left + x, c); }};
  }
  Picture flip() const {
    return {size, channels, [&](int y, int x, int c) { return at(y, size.width - 1 - x, c); }};
  }
  Picture transpose() const {
    return {{size.width, size.height}, channels, [&](int y, int x, int c) { return at(x, y, c); }};
  }
  Picture rotate_clockwise() const { return transpose().flip(); }

  Picture show(int orientation) const {
    constexpr std::array kTurns{0, 0, 2, 2, 1, 1, 3, 3};
    constexpr std::array kMirrored{false, true, false, true, true, false, true, false};
    Picture shown = *this;
    for (int i = 0; i < kTurns[orientation - 1]; ++i) shown = shown.rotate_clockwise();
    return kMirrored[orientation - 1] ? shown.flip() : shown;
  }

  Picture resize_width(int width, Interpolation interpolation) const {
    const Filter filter = whole_filter(size.width, width, interpolation);
    return {{size.height, width}, channels, [&](int y, int x, int c) {
              const Filter::Taps taps = filter.outputs[x];
              double sum = 0;
              for (int k = 0; k < taps.count; ++k) {
                sum +=
                    at(y, filter.in_first + taps.first + k, c) * filter.weights[taps.weights + k];
              }
              return std::clamp<int>(std::floor(sum / (1 << kWeightBits) + 0.5), 0, 255);
            }};
  }

  Picture resize(Size to, Interpolation how, ResizeRule order) const {
    const int lost = size.height - to.height;
    const bool vertical_first =
        lost > 0 && ((order == ResizeRule::kByAspect && size.height > 100 * size.width) ||
                     (order == ResizeRule::kByShrinkage && lost > 2 * (size.width - to.width)));
    if (vertical_first) {
      return transpose().resize_width(to.height, how).transpose().resize_width(to.width, how);
    }
    return resize_width(to.width, how).transpose().resize_width(to.height, how).transpose();
  }
};

Size draw_size(Random& random) {
  if (random.below(12) == 0) return {150 + random.below(200), 1 + random.below(2)};
  return {1 + random.below(70), 1 + random.below(70)};
}

// Returns a step, and does the same to `picture`.
StepPtr draw_step(Picture& picture, Random& random) {
  const Size have = picture.size;
  const Size size = draw_size(random);
  switch (random.below(6)) {
    case 0:
      picture = picture.flip();
      return steps::random_horizontal_flip(1);
    case 1:
      picture = {have, 3,
                 [&](int y, int x, int c) { return picture.at(y, x, c % picture.channels); }};
      return steps::rgb();
    case 2: {  // Even margins, of either sign.
      const int top = random.below((have.height + 1) / 2 + 2) - 2;
      const int left = random.below((have.width + 1) / 2 + 2) - 2;
      const Size crop{have.height - 2 * top, have.width - 2 * left};
      picture = {crop, picture.channels, [&](int y, int x, int c) {
                   y += top;
                   x += left;
                   const bool inside = y >= 0 && y < have.height && x >= 0 && x < have.width;
                   return inside ? picture.at(y, x, c) : 0;
                 }};
      return steps::crop_or_pad(crop, Placement::kCentre, {}, PadMode::kConstant);
    }
    case 3: {
      struct Crop final : Step {
        Rect rect;
        Shape shape_after(Shape before) const override { return {rect.size(), before.channels}; }
        void apply(Canvas& canvas, Random& /*random*/) const override { canvas.crop(rect); }
      };
      const auto step = std::make_shared<Crop>();
      Rect& rect = step->rect = {random.below(have.height), random.below(have.width)};
      rect.height = 1 + random.below(have.height - rect.top);
      rect.width = 1 + random.below(have.width - rect.left);
      picture = picture.crop(rect);
      return step;
    }
    default: {
      const auto interpolation = static_cast<Interpolation>(random.below(7));
      const auto order = static_cast<ResizeRule>(random.below(3));
      picture = picture.resize(size, interpolation, order);
      return steps::resize(size, {interpolation, order});
    }
  }
}

std::vector<uint8_t> tensor_of(const Picture& picture, const Format& format) {
  const auto [height, width] = picture.size;
  const int channels = picture.channels;
  std::vector<uint8_t> bytes(picture.levels.size() * bytes_of(format.dtype));
  for (int i = 0; i < std::ssize(picture.levels); ++i) {
    const int c = i % channels;
    const size_t place = format.channels_last ? i : c * height * width + i / channels;
    if (format.dtype == Dtype::kUint8) {
      bytes[place] = picture.levels[i];
    } else {
      const float value = picture.levels[i] * format.scale[c] + format.bias[c];
      std::memcpy(&bytes[place * sizeof value], &value, sizeof value);
    }
  }
  return bytes;
}

TEST_CASE("a pipeline gives what its steps give one at a time") {
  Random random(2);
  for (int round = 0; round < 600; ++round) {
    CAPTURE(round);
    Picture stored(draw_size(random), random.below(2) == 0 ? 1 : 3,
                   [&](int, int, int) { return random.below(256); });
    const int orientation = 1 + random.below(8);
    Picture expected = stored.show(orientation);
    std::vector<StepPtr> steps(random.below(5));
    for (StepPtr& step : steps) step = draw_step(expected, random);
    const Format format{random.below(2) == 0 ? Dtype::kUint8 : Dtype::kFloat32,
                        random.below(2) == 0,
                        {0.1F, 0.2F, 0.3F},
                        {-1, -2, -3}};

    const Pipeline pipeline({.channels = stored.channels, .background = {}}, steps, {{{}, format}},
                            0);
    const auto decoder = open_pixels(
        {stored.levels.data(), stored.size, stored.channels, stored.size.width * stored.channels},
        orientation);
    std::vector<uint8_t> actual(pipeline.bytes_for(0, expected.size));
    const bool has_slot = pipeline.shapes()[0].size.has_value();
    const std::vector<uint8_t*> slots(has_slot ? 1 : 0, actual.data());
    const Transformed result = std::move(pipeline.run(*decoder, 0, slots)[0]);
    REQUIRE(result.geometry.size == expected.size);
    if (!has_slot) std::copy_n(result.values.data(), actual.size(), actual.data());
    REQUIRE(result.geometry.stored == stored.size);
    REQUIRE(actual == tensor_of(expected, format));
  }
}

}  // namespace
}  // namespace pyshard::image
