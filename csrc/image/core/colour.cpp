#include "image/core/colour.h"

#include <cstring>

namespace pyshard::image {
namespace {

// value / 255, rounded.
uint8_t divide_by_255(unsigned value) {
  value += 128;
  return static_cast<uint8_t>((value + (value >> 8)) >> 8);
}

template <size_t kIn, size_t kOut, typename Convert>
Pixels narrow(Pixels pixels, Convert convert) {
  for (int y = 0; y < pixels.size.height; ++y) {
    uint8_t* row = pixels.row(y);
    for (int x = 0; x < pixels.size.width; ++x) {
      const std::array<uint8_t, kOut> converted = convert(row + x * kIn);
      std::memcpy(row + x * kOut, converted.data(), kOut);
    }
  }
  pixels.channels = kOut;
  return pixels;
}

}  // namespace

Pixels rgb_to_grey(const Pixels& rgb) {
  return narrow<3, 1>(rgb, [](const uint8_t* in) { return std::array{luma(in)}; });
}

Pixels cmyk_to_rgb(const Pixels& cmyk) {
  return narrow<4, 3>(cmyk, [](const uint8_t* in) {
    Colour out;
    for (int c = 0; c < 3; ++c) out[c] = in[3] - divide_by_255((255 - in[c]) * in[3]);
    return out;
  });
}

Pixels blend_onto(const Pixels& rgba, Colour background) {
  return narrow<4, 3>(rgba, [&](const uint8_t* in) {
    Colour out;
    for (int c = 0; c < 3; ++c)
      out[c] = divide_by_255(in[c] * in[3] + background[c] * (255 - in[3]));
    return out;
  });
}

void grey_to_rgb(const Pixels& grey, const Pixels& rgb) {
  for (int y = 0; y < grey.size.height; ++y) {
    const uint8_t* in = grey.row(y);
    uint8_t* out = rgb.row(y);
    for (int x = 0; x < grey.size.width; ++x, out += 3) out[0] = out[1] = out[2] = in[x];
  }
}

}  // namespace pyshard::image
