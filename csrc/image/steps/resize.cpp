#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <utility>

#include "base/error.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class Resize final : public Step {
 public:
  using Target = std::function<Size(Size, Random&)>;

  // `fixed` is what `target` gives, if that is the same for every image.
  Resize(Target target, bool draws, Resizing how, std::optional<Size> fixed = std::nullopt)
      : target_(std::move(target)), draws_(draws), how_(how), fixed_(fixed) {}

  Shape shape_after(Shape before) const override {
    Random unused(0);
    return {before.size && !draws_ ? target_(*before.size, unused) : fixed_, before.channels};
  }

  bool draws() const override { return draws_; }
  bool defers(const Canvas& canvas) const override { return canvas.defers_resize(); }

  Motion motion() const override { return Motion::kResize | only_if(draws_, Motion::kRandom); }

  void apply(Canvas& canvas, Random& random) const override {
    canvas.resize(target_(canvas.size(), random), how_.interpolation, how_.rule);
  }

 private:
  Target target_;
  bool draws_;
  Resizing how_;
  std::optional<Size> fixed_;
};

}  // namespace

Size truncated(double height, double width) {
  if (!(std::max(height, width) <= std::numeric_limits<int>::max())) {
    throw DataError("the image is too elongated to resize with its aspect kept");
  }
  return {std::max(static_cast<int>(height), 1), std::max(static_cast<int>(width), 1)};
}

Size short_side_size(Size size, std::optional<int> side, std::optional<int> max_size) {
  int64_t shorter = std::min(size.height, size.width);
  int64_t longer = std::max(size.height, size.width);
  if (side) {
    longer = *side * longer / shorter;
    shorter = *side;
  }
  if (max_size && (!side || longer > *max_size)) {
    shorter = *max_size * shorter / longer;
    longer = *max_size;
  }
  const Size tall = truncated(static_cast<double>(longer), static_cast<double>(shorter));
  return size.width <= size.height ? tall : Size{tall.width, tall.height};
}

StepPtr resize(Size size, Resizing how) {
  return std::make_shared<Resize>([size](Size, Random&) { return size; }, false, how, size);
}

StepPtr resize_short_side(std::optional<int> side, std::optional<int> max_size, Resizing how) {
  const auto target = [=](Size size, Random&) { return short_side_size(size, side, max_size); };
  return std::make_shared<Resize>(target, false, how);
}

StepPtr resize_keep_ratio(Size frame, double longest, Jitter scale, Jitter aspect, Resizing how) {
  const auto target = [=](Size size, Random& random) {
    const auto [least, most] =
        std::minmax({1.0 * size.height / frame.height, 1.0 * size.width / frame.width});
    const double ratio = most * longest + least * (1 - longest);
    double zoom = 1;
    if (random.uniform() < scale.probability) {
      zoom = random.uniform(scale.range[0], scale.range[1]);
      if (scale.of_area) zoom = 1 / std::sqrt(zoom);
    }
    double widening = 1;
    if (random.uniform() < aspect.probability) {
      const auto [low, high] = aspect.range;
      widening = aspect.of_area ? std::exp(random.uniform(std::log(low), std::log(high)) / 2)
                                : random.uniform(low, high);
    }
    return truncated(std::nearbyint(size.height * (zoom / widening) / ratio),
                     std::nearbyint(size.width * (zoom * widening) / ratio));
  };
  return std::make_shared<Resize>(target, scale.probability > 0 || aspect.probability > 0, how);
}

StepPtr resize_to_patches(Size patch, int count, Resizing how) {
  const auto target = [=](Size size, Random&) {
    const auto down = [&](double zoom) { return std::ceil(size.height * zoom / patch.height); };
    const auto across = [&](double zoom) { return std::ceil(size.width * zoom / patch.width); };
    // The bounds and the precision of timm's search decide which of two close sizes it finds.
    double fits = 1e-5 / 10;
    for (double exceeds = 100; exceeds - fits >= 1e-5;) {
      const double zoom = (fits + exceeds) / 2;
      (down(zoom) * across(zoom) <= count ? fits : exceeds) = zoom;
    }
    return truncated(down(fits) * patch.height, across(fits) * patch.width);
  };
  return std::make_shared<Resize>(target, false, how);
}

// The order of the operations is that of Qwen2-VL's processor, since it decides how sizes round.
StepPtr resize_to_patch_range(int patch, int least, int most, Resizing how) {
  const auto target = [patch = 1.0 * patch, least, most](Size size, Random&) {
    const double height = size.height;
    const double width = size.width;
    if (std::max(height, width) / std::min(height, width) > 200) {
      throw DataError("its sides are over 200 to 1, which is the limit of Qwen2-VL's rule");
    }
    double down = std::nearbyint(height / patch);
    double across = std::nearbyint(width / patch);
    if (down * across > most) {
      const double by = std::sqrt(height * width / (most * patch * patch));
      down = std::max(std::floor(height / by / patch), 1.0);
      across = std::max(std::floor(width / by / patch), 1.0);
    } else if (down * across < least) {
      const double by = std::sqrt(least * patch * patch / (height * width));
      down = std::ceil(height * by / patch);
      across = std::ceil(width * by / patch);
    }
    return truncated(down * patch, across * patch);
  };
  return std::make_shared<Resize>(target, false, how);
}

StepPtr scale_jitter(Size frame, Range scale, Resizing how) {
  const auto target = [=](Size size, Random& random) {
    const double fit = std::min(1.0 * frame.height / size.height, 1.0 * frame.width / size.width);
    // In single precision, as torchvision truncates it.
    const float zoom =
        static_cast<float>(fit) * static_cast<float>(random.uniform(scale[0], scale[1]));
    return truncated(static_cast<float>(size.height) * zoom, static_cast<float>(size.width) * zoom);
  };
  return std::make_shared<Resize>(target, true, how);
}

StepPtr random_shortest_size(std::vector<int> sides, std::optional<int> max_size, Resizing how) {
  const auto target = [sides = std::move(sides), max_size](Size size, Random& random) {
    const double side = sides.at(random.below(static_cast<int>(sides.size())));
    double zoom = side / std::min(size.height, size.width);
    if (max_size) zoom = std::min(zoom, 1.0 * *max_size / std::max(size.height, size.width));
    return truncated(size.height * zoom, size.width * zoom);
  };
  return std::make_shared<Resize>(target, true, how);
}

}  // namespace pyshard::image::steps
