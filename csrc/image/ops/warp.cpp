#include "image/ops/warp.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

namespace pyshard::image {
namespace {

// Pillow steps through the input in 16.16 fixed point, and its rounding picks the pixels.
template <size_t kChannels>
void warp_nearest(const Pixels in, const Matrix& m, const Colour fill, const Pixels out) {
  const auto fixed = [](double value) {
    return static_cast<int64_t>(std::floor(value * 65536.0 + 0.5));
  };
  const int64_t x_step = fixed(m[0]);
  const int64_t y_step = fixed(m[3]);
  for (int row = 0; row < out.size.height; ++row) {
    int64_t x = fixed(m[2] + m[0] * 0.5 + m[1] * 0.5) + row * fixed(m[1]);
    int64_t y = fixed(m[5] + m[3] * 0.5 + m[4] * 0.5) + row * fixed(m[4]);
    uint8_t* to = out.row(row);
    for (int column = 0; column < out.size.width; ++column, x += x_step, y += y_step) {
      const bool inside = x >= 0 && x >> 16 < in.size.width && y >= 0 && y >> 16 < in.size.height;
      const uint8_t* from =
          inside ? in.data + (y >> 16) * in.stride + (x >> 16) * kChannels : fill.data();
      std::memcpy(to + column * kChannels, from, kChannels);
    }
  }
}

void warp_bilinear(const Pixels in, const Matrix& m, const Colour fill, const Pixels out) {
  const int height = in.size.height;
  const int width = in.size.width;
  const auto between = [](double a, double b, double share) { return a + (b - a) * share; };
  for (int row = 0; row < out.size.height; ++row) {
    for (int column = 0; column < out.size.width; ++column) {
      uint8_t* to = out.at(row, column);
      const double x = m[0] * (column + 0.5) + m[1] * (row + 0.5) + m[2];
      const double y = m[3] * (column + 0.5) + m[4] * (row + 0.5) + m[5];
      if (x < 0 || x >= width || y < 0 || y >= height) {
        std::copy_n(fill.begin(), out.channels, to);
        continue;
      }
      const int left = static_cast<int>(std::floor(x - 0.5));
      const int top = static_cast<int>(std::floor(y - 0.5));
      const auto along = [&](int line, int c) {
        return between(in.at(line, std::max(left, 0))[c],
                       in.at(line, std::min(left + 1, width - 1))[c], x - 0.5 - left);
      };
      for (int c = 0; c < out.channels; ++c) {
        to[c] = static_cast<uint8_t>(between(
            along(std::max(top, 0), c), along(std::min(top + 1, height - 1), c), y - 0.5 - top));
      }
    }
  }
}

}  // namespace

Matrix rotation(double degrees, Size size) {
  const double angle = -(degrees < 0 ? degrees + 360 : degrees) * (std::numbers::pi / 180);
  // Rounded, so that a quarter turn is exact.
  const double cos = std::nearbyint(std::cos(angle) * 1e15) / 1e15;
  const double sin = std::nearbyint(std::sin(angle) * 1e15) / 1e15;
  const double x = size.width / 2.0;
  const double y = size.height / 2.0;
  return {cos, sin, cos * -x + sin * -y + x, -sin, cos, -sin * -x + cos * -y + y};
}

void warp(const Pixels& in, const Matrix& matrix, bool bilinear, Colour fill, const Pixels& out) {
  if (bilinear) return warp_bilinear(in, matrix, fill, out);
  if (in.channels == 1) return warp_nearest<1>(in, matrix, fill, out);
  warp_nearest<3>(in, matrix, fill, out);
}

}  // namespace pyshard::image
