// The changes that blend an image with a duller one: black, flat, grey or smooth.
#include <algorithm>
#include <cmath>
#include <vector>

#include "image/core/colour.h"
#include "image/ops/adjust.h"
#include "image/ops/rows.h"

namespace pyshard::image {
namespace {

using enum Arithmetic;

inline uint8_t truncated(float value) {
  return static_cast<uint8_t>(std::clamp(static_cast<int>(value), 0, 255));
}

// From `base` towards `level` and beyond.
template <Arithmetic kArithmetic>
class Blend {
 public:
  // Beyond kMost a factor saturates every level anyway; capping it keeps the result within an int.
  explicit Blend(double factor)
      : by_(static_cast<float>(std::clamp(factor, -kMost, kMost))),
        rest_(static_cast<float>(1 - std::clamp(factor, -kMost, kMost))) {}

  uint8_t operator()(float base, float level) const {
    if constexpr (kArithmetic == kPillow) return truncated(base + by_ * (level - base));
    if constexpr (kArithmetic == kTorchV1) return truncated(by_ * level + rest_ * base);
    return truncated(std::fma(base, rest_, by_ * level));
  }

  uint8_t sharpen(float smooth, float level) const {
    if constexpr (kArithmetic == kTorchV2) return truncated(std::fma(smooth - level, rest_, level));
    return (*this)(smooth, level);
  }

 private:
  static constexpr double kMost = 65536;
  float by_;
  float rest_;
};

template <Arithmetic kArithmetic>
inline int grey_of(const uint8_t* rgb) {
  if constexpr (kArithmetic == kPillow) return luma(rgb);
  const float red = 0.2989F * static_cast<float>(rgb[0]);
  const auto green = static_cast<float>(rgb[1]);
  const auto blue = static_cast<float>(rgb[2]);
  if constexpr (kArithmetic == kTorchV1) {
    return static_cast<int>(red + 0.587F * green + 0.114F * blue);
  }
  return static_cast<int>(std::fma(blue, 0.114F, std::fma(green, 0.587F, red)));
}

template <Arithmetic kArithmetic>
float mean_grey(const Pixels& pixels) {
  uint64_t sum = 0;
  for_rows(pixels, [&sum, grey = pixels.channels == 1](const uint8_t* row, size_t bytes) {
    uint64_t in_row = 0;
    if (grey) {
      for (size_t i = 0; i < bytes; ++i) in_row += row[i];
    } else {
      for (size_t x = 0; x < bytes / 3; ++x) in_row += grey_of<kArithmetic>(row + 3 * x);
    }
    sum += in_row;
  });
  const double exact = static_cast<double>(sum) / static_cast<double>(pixels.size.area());
  return static_cast<float>(kArithmetic == kPillow ? std::floor(exact + 0.5) : exact);
}

// Blends with the image smoothed by (1 1 1, 1 5 1, 1 1 1) / 13, which leaves the border as it is.
template <Arithmetic kArithmetic>
void sharpen(const Pixels& pixels, double factor) {
  const size_t bytes = pixels.row_bytes();
  std::vector<uint8_t> above(pixels.data, pixels.data + bytes);
  std::vector<uint8_t> here(bytes);
  vectorized([&] {
    const Blend<kArithmetic> blend(factor);
    const size_t step = pixels.channels;
    const size_t end = bytes - step;
    for (int y = 1; y + 1 < pixels.size.height; ++y, above.swap(here)) {
      std::copy_n(pixels.row(y), bytes, here.begin());
      uint8_t* __restrict out = pixels.row(y);
      const uint8_t* up = above.data();
      const uint8_t* middle = here.data();
      const uint8_t* down = pixels.row(y + 1);
      for (size_t i = step; i < end; ++i) {
        const auto three = [&](const uint8_t* row) {
          return row[i - step] + row[i] + row[i + step];
        };
        const auto sum =
            static_cast<uint16_t>(three(up) + three(middle) + three(down) + 4 * middle[i] + 6);
        const int smooth = sum / 13;
        out[i] = blend.sharpen(static_cast<float>(smooth), middle[i]);
      }
    }
  });
  if (kArithmetic != kTorchV1 || !pixels.size.covers({3, 3})) return;
  // v1 blends the border with itself, which can round down.
  const auto [height, width] = pixels.size;
  for (const Rect side : {Rect{0, 0, 1, width}, Rect{height - 1, 0, 1, width},
                          Rect{1, 0, height - 2, 1}, Rect{1, width - 1, height - 2, 1}}) {
    map_levels(pixels.crop(side),
               [blend = Blend<kArithmetic>(factor)](float level) { return blend(level, level); });
  }
}

}  // namespace

void adjust_brightness(const Pixels& pixels, double factor, Arithmetic /*all agree*/) {
  map_levels(pixels, [blend = Blend<kPillow>(factor)](float level) { return blend(0, level); });
}

void adjust_contrast(const Pixels& pixels, double factor, Arithmetic arithmetic) {
  with_constant(arithmetic, [&]<Arithmetic kAs>(Constant<kAs>) {
    const float mean = mean_grey<kAs>(pixels);
    map_levels(pixels,
               [mean, blend = Blend<kAs>(factor)](float level) { return blend(mean, level); });
  });
}

void adjust_saturation(const Pixels& pixels, double factor, Arithmetic arithmetic) {
  if (pixels.channels == 1) return;
  with_constant(arithmetic, [&]<Arithmetic kAs>(Constant<kAs>) {
    for_rows(pixels, [blend = Blend<kAs>(factor)](uint8_t* row, size_t bytes) {
      for (size_t x = 0; x < bytes / 3; ++x) {
        uint8_t* pixel = row + 3 * x;
        const auto grey = static_cast<float>(grey_of<kAs>(pixel));
        for (int c = 0; c < 3; ++c) pixel[c] = blend(grey, pixel[c]);
      }
    });
  });
}

void adjust_sharpness(const Pixels& pixels, double factor, Arithmetic arithmetic) {
  with_constant(arithmetic, [&]<Arithmetic kAs>(Constant<kAs>) { sharpen<kAs>(pixels, factor); });
}

void make_grey(const Pixels& rgb, Arithmetic arithmetic, const Pixels& grey) {
  with_constant(arithmetic, [&]<Arithmetic kAs>(Constant<kAs>) {
    vectorized([&] {
      const size_t width = rgb.size.width;
      for (int y = 0; y < rgb.size.height; ++y) {
        const uint8_t* in = rgb.row(y);
        uint8_t* __restrict out = grey.row(y);
        const auto at = [in](size_t x) { return static_cast<uint8_t>(grey_of<kAs>(in + 3 * x)); };
        if (grey.channels == 1) {
          for (size_t x = 0; x < width; ++x) out[x] = at(x);
        } else {
          for (size_t x = 0; x < width; ++x) out[3 * x] = out[3 * x + 1] = out[3 * x + 2] = at(x);
        }
      }
    });
  });
}

void blend_with(const Pixels& pixels, const Pixels& other, float share) {
  vectorized([&] {
    const Blend<kPillow> blend(share);
    const size_t bytes = pixels.row_bytes();
    for (int y = 0; y < pixels.size.height; ++y) {
      uint8_t* __restrict row = pixels.row(y);
      const uint8_t* towards = other.row(y);
      for (size_t i = 0; i < bytes; ++i) row[i] = blend(row[i], towards[i]);
    }
  });
}

}  // namespace pyshard::image
