// Conversions between channel layouts, with Pillow's arithmetic. Those that return pixels work in
// place, and the result keeps the input's stride.
#pragma once

#include <array>
#include <cstdint>

#include "image/core/pixels.h"

namespace pyshard::image {

using Colour = std::array<uint8_t, 3>;
using Values = std::array<float, 3>;  // By channel.

inline Values as_values(Colour colour) {
  const auto level = [&](size_t channel) { return static_cast<float>(colour[channel]); };
  return {level(0), level(1), level(2)};
}

inline uint8_t luma(const uint8_t* rgb) {
  return static_cast<uint8_t>((rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 0x8000) >> 16);
}

Pixels rgb_to_grey(const Pixels& rgb);
// From the inverted inks that JPEG files store.
Pixels cmyk_to_rgb(const Pixels& cmyk);
Pixels blend_onto(const Pixels& rgba, Colour background);
void grey_to_rgb(const Pixels& grey, const Pixels& rgb);

}  // namespace pyshard::image
