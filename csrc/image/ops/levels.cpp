// The changes that map each level of a channel to another.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "image/ops/adjust.h"
#include "image/ops/rows.h"

namespace pyshard::image {
namespace {

using Table = std::array<uint8_t, 256>;
using Tables = std::array<Table, 3>;  // By channel.

constexpr Table kUnchanged = [] {
  Table table{};
  std::iota(table.begin(), table.end(), 0);
  return table;
}();

// Calls `visit(level, channel)` for each byte.
template <typename Visit>
void for_levels(const Pixels& pixels, Visit visit) {
  const size_t bytes = pixels.row_bytes();
  for (int y = 0; y < pixels.size.height; ++y) {
    uint8_t* row = pixels.row(y);
    if (pixels.channels == 1) {
      for (size_t i = 0; i < bytes; ++i) visit(row[i], 0);
      continue;
    }
    for (size_t i = 0; i < bytes; i += 3) {
      for (size_t c = 0; c < 3; ++c) visit(row[i + c], c);
    }
  }
}

void look_up(const Pixels& pixels, const Tables& tables) {
  if (tables == Tables{kUnchanged, kUnchanged, kUnchanged}) return;
  for_levels(pixels, [&tables](uint8_t& level, size_t c) { level = tables[c][level]; });
}

uint8_t stretched(int level, int darkest, int lightest, Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::kPillow) {
    const double scale = 255.0 / (lightest - darkest);
    return static_cast<uint8_t>(level * scale - darkest * scale);
  }
  const auto above = static_cast<float>(level - darkest);
  const auto range = static_cast<float>(lightest - darkest);
  const float value = arithmetic == Arithmetic::kTorchV1 ? above * (1 / range * 255)
                                                         : above / (range * (1.0F / 255));
  return static_cast<uint8_t>(std::min(value, 255.0F));
}

}  // namespace

void posterize(const Pixels& pixels, int bits) {
  map_levels(pixels, [mask = 0xff00 >> std::clamp(bits, 0, 8)](int level) {
    return static_cast<uint8_t>(level & mask);
  });
}

void solarize(const Pixels& pixels, double threshold) {
  const int first = static_cast<int>(std::clamp(std::ceil(threshold), 0.0, 256.0));
  map_levels(pixels, [first](int level) {
    return static_cast<uint8_t>(level < first ? level : 255 - level);
  });
}

void lift_shadows(const Pixels& pixels, int levels) {
  map_levels(pixels, [by = std::clamp(levels, 0, 128)](int level) {
    return static_cast<uint8_t>(level < 128 ? level + by : level);
  });
}

void autocontrast(const Pixels& pixels, Arithmetic arithmetic) {
  constexpr size_t kLanes = 96;  // Whole vectors and whole pixels, so a lane keeps to a channel.
  std::array<uint8_t, kLanes> least;
  std::array<uint8_t, kLanes> most{};
  least.fill(255);
  for_rows(pixels, [&](const uint8_t* __restrict row, size_t bytes) {
    for (size_t start = 0; start < bytes; start += kLanes) {
      for (size_t i = 0; i < std::min(kLanes, bytes - start); ++i) {
        least[i] = std::min(least[i], row[start + i]);
        most[i] = std::max(most[i], row[start + i]);
      }
    }
  });
  Tables tables{kUnchanged, kUnchanged, kUnchanged};
  for (int c = 0; c < pixels.channels; ++c) {
    int darkest = 255;
    int lightest = 0;
    for (size_t i = c; i < kLanes; i += pixels.channels) {
      darkest = std::min<int>(darkest, least[i]);
      lightest = std::max<int>(lightest, most[i]);
    }
    for (int level = darkest; darkest < lightest && level <= lightest; ++level) {
      tables[c][level] = stretched(level, darkest, lightest, arithmetic);
    }
  }
  look_up(pixels, tables);
}

void equalize(const Pixels& pixels) {
  std::array<std::array<int64_t, 256>, 3> histograms{};
  for_levels(pixels, [&histograms](uint8_t level, size_t c) { ++histograms[c][level]; });
  Tables tables{kUnchanged, kUnchanged, kUnchanged};
  for (int c = 0; c < pixels.channels; ++c) {
    const auto& histogram = histograms[c];
    int lightest = 255;
    while (histogram[lightest] == 0) --lightest;
    const int64_t step = (pixels.size.area() - histogram[lightest]) / 255;
    int64_t below = step / 2;
    for (int level = 0; step > 0 && level < 256; below += histogram[level++]) {
      tables[c][level] = static_cast<uint8_t>(std::min<int64_t>(below / step, 255));
    }
  }
  look_up(pixels, tables);
}

}  // namespace pyshard::image
