#include "image/ops/adjust.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "image/core/colour.h"
#include "image/kernels/vectorize.h"

namespace pyshard::image {
namespace {

using Histogram = std::array<int64_t, 256>;
using Table = std::array<uint8_t, 256>;

// From `base` towards `level` and beyond, in single precision and truncated, as Image.blend does.
inline uint8_t blend(int base, int level, float factor) {
  const float value = static_cast<float>(base) + factor * static_cast<float>(level - base);
  return static_cast<uint8_t>(std::clamp(static_cast<int>(value), 0, 255));
}

// Beyond this a factor saturates every level anyway; capping it keeps `blend` within an int.
float capped(double factor) { return static_cast<float>(std::min(factor, 65536.0)); }

// Calls `change(row, bytes)`, vectorised, for each row.
template <typename Change>
void for_rows(const Pixels& pixels, Change change) {
  vectorized([&] {
    const Change own = change;  // A copy that stores to the row cannot alias.
    for (int y = 0; y < pixels.size.height; ++y) own(pixels.row(y), pixels.row_bytes());
  });
}

template <typename Map>
void map_levels(const Pixels& pixels, Map map) {
  for_rows(pixels, [map](uint8_t* row, size_t bytes) {
    for (size_t i = 0; i < bytes; ++i) row[i] = map(row[i]);
  });
}

// Maps each channel through the table that `make` derives from its histogram.
template <typename Make>
void map_by_histogram(const Pixels& pixels, Make make) {
  const size_t channels = pixels.channels;
  const size_t bytes = pixels.row_bytes();
  for (size_t c = 0; c < channels; ++c) {
    Histogram histogram{};
    for (int y = 0; y < pixels.size.height; ++y) {
      const uint8_t* row = pixels.row(y);
      for (size_t i = c; i < bytes; i += channels) ++histogram[row[i]];
    }
    int darkest = 0;
    int lightest = 255;
    while (histogram[darkest] == 0) ++darkest;
    while (histogram[lightest] == 0) --lightest;
    if (darkest == lightest) continue;
    const Table table = make(histogram, darkest, lightest);
    for (int y = 0; y < pixels.size.height; ++y) {
      uint8_t* row = pixels.row(y);
      for (size_t i = c; i < bytes; i += channels) row[i] = table[row[i]];
    }
  }
}

}  // namespace

void adjust_brightness(const Pixels& pixels, double factor) {
  map_levels(pixels, [by = capped(factor)](int level) { return blend(0, level, by); });
}

void adjust_contrast(const Pixels& pixels, double factor) {
  uint64_t sum = 0;
  for_rows(pixels, [&sum, grey = pixels.channels == 1](const uint8_t* row, size_t bytes) {
    uint64_t in_row = 0;
    if (grey) {
      for (size_t i = 0; i < bytes; ++i) in_row += row[i];
    } else {
      for (size_t x = 0; x < bytes / 3; ++x) in_row += luma(row + 3 * x);
    }
    sum += in_row;
  });
  const double exact = static_cast<double>(sum) / static_cast<double>(pixels.size.area());
  const int mean = static_cast<int>(std::floor(exact + 0.5));
  map_levels(pixels, [mean, by = capped(factor)](int level) { return blend(mean, level, by); });
}

void adjust_saturation(const Pixels& pixels, double factor) {
  if (pixels.channels == 1) return;
  for_rows(pixels, [by = capped(factor)](uint8_t* row, size_t bytes) {
    for (size_t x = 0; x < bytes / 3; ++x) {
      uint8_t* pixel = row + 3 * x;
      const int grey = luma(pixel);
      for (int c = 0; c < 3; ++c) pixel[c] = blend(grey, pixel[c], by);
    }
  });
}

// Blends with the image smoothed by (1 1 1, 1 5 1, 1 1 1) / 13, which leaves the border as it is.
void adjust_sharpness(const Pixels& pixels, double factor) {
  const size_t bytes = pixels.row_bytes();
  std::vector<uint8_t> above(pixels.data, pixels.data + bytes);
  std::vector<uint8_t> here(bytes);
  vectorized([&] {
    const float by = capped(factor);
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
        out[i] = blend(sum / 13, middle[i], by);
      }
    }
  });
}

void posterize(const Pixels& pixels, int bits) {
  map_levels(pixels,
             [mask = 0xff00 >> bits](int level) { return static_cast<uint8_t>(level & mask); });
}

void solarize(const Pixels& pixels, double threshold) {
  const int first = static_cast<int>(std::clamp(std::ceil(threshold), 0.0, 256.0));
  map_levels(pixels, [first](int level) {
    return static_cast<uint8_t>(level < first ? level : 255 - level);
  });
}

void autocontrast(const Pixels& pixels) {
  map_by_histogram(pixels, [](const Histogram& /*histogram*/, int darkest, int lightest) {
    const double scale = 255.0 / (lightest - darkest);
    Table table{};
    for (int level = darkest; level <= lightest; ++level) {
      table[level] = static_cast<uint8_t>(level * scale - darkest * scale);
    }
    return table;
  });
}

void equalize(const Pixels& pixels) {
  map_by_histogram(pixels, [&](const Histogram& histogram, int /*darkest*/, int lightest) {
    const int64_t step = (pixels.size.area() - histogram[lightest]) / 255;
    Table table{};
    int64_t below = step / 2;
    for (int level = 0; level < 256; below += histogram[level++]) {
      table[level] = static_cast<uint8_t>(step == 0 ? level : std::min<int64_t>(below / step, 255));
    }
    return table;
  });
}

}  // namespace pyshard::image
