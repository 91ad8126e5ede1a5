#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "image/jpeg/frame.h"

namespace pyshard::image::jpeg {

using Predictors = std::array<int16_t, kMostComponents>;

// An MCU at which decoding can start.
struct Point {
  int row;
  int column;
  uint32_t position;      // In the scan's Bits.
  Predictors predictors;  // The DC that each component had last.
};

using Points = std::vector<Point>;

}  // namespace pyshard::image::jpeg
