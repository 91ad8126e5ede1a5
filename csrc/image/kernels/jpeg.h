// The kernels of the JPEG fast path. Kernels has their contracts, and is the way to call them.
#pragma once

#include <string_view>

#include "image/kernels/dct.h"
#include "image/kernels/row_sink.h"

namespace pyshard::image {

// JFIF's colour conversion with 15 fractional bits, less the whole parts. For every input they
// round as libjpeg's 16 bits do.
inline constexpr int16_t kRedPerCr = 13173;
inline constexpr int16_t kGreenPerCb = -11277;
inline constexpr int16_t kGreenPerCr = -23401;
inline constexpr int16_t kBluePerCb = 25297;

// Two rows each of Cb and Cr, at half the width, for libjpeg's triangle filter. They start one
// value left of the first pixel's own.
struct ChromaRows {
  std::array<const uint8_t*, 2> near;
  std::array<const uint8_t*, 2> far;  // On the other side of the new row, or `near` again.
  std::array<int16_t, 2> biases;      // For a value's left and right pixel, in sixteenths.
  bool starts_right;                  // Whether the first pixel is a right one.
};

using SmoothToRgb = void(const uint8_t* y, const ChromaRows& chroma, size_t count, uint8_t* out);
using Unstuff = uint8_t*(std::string_view& rest, uint8_t* out);
using InverseDct = bool(const BlockRow& row);
using YcbcrToRgb = void(const uint8_t* y, const uint8_t* cb, const uint8_t* cr, size_t count,
                        uint8_t* out);
using YcbcrToPlanes = void(const uint8_t* y, const uint8_t* cb, const uint8_t* cr, size_t count,
                           RgbRow out);
using SmoothToPlanes = void(const uint8_t* y, const ChromaRows& chroma, size_t count, RgbRow out);

namespace scalar {
Unstuff unstuff;
InverseDct inverse_dct;
YcbcrToRgb ycbcr_to_rgb;
}  // namespace scalar

namespace avx2 {
Unstuff unstuff;
InverseDct inverse_dct;
YcbcrToRgb ycbcr_to_rgb;
SmoothToRgb smooth_to_rgb;
YcbcrToPlanes ycbcr_to_planes;
SmoothToPlanes smooth_to_planes;
void interleave(RgbRow in, size_t count, uint8_t* out);
}  // namespace avx2

namespace avx512 {
InverseDct inverse_dct;
YcbcrToRgb ycbcr_to_rgb;
SmoothToRgb smooth_to_rgb;
}  // namespace avx512

namespace neon {
Unstuff unstuff;
InverseDct inverse_dct;
YcbcrToRgb ycbcr_to_rgb;
SmoothToRgb smooth_to_rgb;
}  // namespace neon

}  // namespace pyshard::image
