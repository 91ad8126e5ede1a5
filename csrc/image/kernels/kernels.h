// The inner loops, once for each CPU family. All give the same bytes as the scalar reference.
//
// A vertical convolution needs no shuffles, whatever the scale. So for the horizontal pass, a strip
// of kStrip rows is transposed, unless the CPU has shuffles that are wide enough to do without.
// Narrow ones are enough where the decoder can keep the channels apart.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "image/core/pixels.h"
#include "image/kernels/jpeg.h"
#include "image/kernels/row_filter.h"
#include "image/ops/filter.h"

namespace pyshard::image {

inline constexpr int kStrip = 32;
inline constexpr int kTile = 16;

enum class Dtype : uint8_t { kUint8, kFloat32, kFloat16, kBfloat16 };

constexpr size_t bytes_of(Dtype dtype) {
  if (dtype == Dtype::kUint8) return 1;
  return dtype == Dtype::kFloat32 ? 4 : 2;
}

// Value i becomes value * scale[i % kPeriod] + bias[i % kPeriod], rounded after each operation.
// Both repeat after three values, which are a pixel's channels.
struct Affine {
  static constexpr size_t kPeriod = 24;
  std::array<float, kPeriod> scale;
  std::array<float, kPeriod> bias;
};

// What takes a JPEG through the horizontal pass without ever interleaving its channels.
struct PlanarKernels {
  static constexpr int kRowsTogether = 4;

  // As `ycbcr_to_rgb` and `smooth_to_rgb`.
  YcbcrToPlanes* ycbcr_to_planes;
  SmoothToPlanes* smooth_to_planes;
  // The horizontal pass over rows of one channel. It takes their count rounded up to kRowsTogether,
  // reads up to 32 bytes after each, and writes all of the filter's groups.
  void (*convolve_rows)(const Pixels& in, const RowFilter& filter, uint8_t* out,
                        ptrdiff_t out_stride);
  // To RGB pixels. It reads and writes `count` rounded up to 32.
  void (*interleave)(RgbRow in, size_t count, uint8_t* out);
};

struct Kernels {
  const char* name;

  // Writes one row of `out` for each of `outputs`, as the weighted sum of rows of `in`. It reads
  // and writes `bytes` rounded up to kStrip.
  void (*convolve)(const uint8_t* in, ptrdiff_t in_stride, const Filter& filter,
                   std::span<const Filter::Taps> outputs, size_t bytes, uint8_t* out,
                   ptrdiff_t out_stride);
  // out[x * kStrip + y] = rows[y][x], for `bytes` rounded up to kTile.
  void (*to_columns)(const std::array<const uint8_t*, kStrip>& rows, size_t bytes, uint8_t* out);
  // out[y * out_stride + x] = in[x * in_stride + y], for kStrip rows and for `columns` rounded up
  // to kTile.
  void (*to_rows)(const uint8_t* in, ptrdiff_t in_stride, size_t columns, uint8_t* out,
                  ptrdiff_t out_stride);
  // Writes exactly `count` values of a floating-point type.
  void (*to_float)(const uint8_t* in, size_t count, const Affine& affine, Dtype dtype, void* out);
  // Takes coded bytes from `rest` up to a marker or the end, and writes them without the zero that
  // follows each 0xff. Returns the end of those. It may write up to 64 bytes more.
  Unstuff* unstuff;
  // Dequantises and transforms blocks. False, with any pixels, if one is beyond kLargestColumn.
  InverseDct* inverse_dct;
  // From planes to interleaved pixels. It may read and write `count` rounded up to 32.
  YcbcrToRgb* ycbcr_to_rgb;

  // The others may be null. Each does in one pass what takes several of those above.

  // The horizontal pass. Rows of `out` have their channels `plane_pitch` apart, or interleaved if
  // that is 0, and room for a width rounded up to kTile. False if the filter's steps are too wide.
  bool (*convolve_across)(const Pixels& in, const Filter& filter, uint8_t* out,
                          ptrdiff_t out_stride, size_t plane_pitch) = nullptr;
  // `ycbcr_to_rgb` for chroma that has yet to be doubled.
  SmoothToRgb* smooth_to_rgb = nullptr;
  const PlanarKernels* planar = nullptr;
};

// Those that this CPU can run, the fastest first and the scalar reference last.
std::vector<const Kernels*> available_kernels();
// The fastest, unless PYSHARD_SIMD names another. Throws std::invalid_argument on a wrong name.
const Kernels& kernels();

const Kernels& scalar_kernels();
// Null on other CPUs.
const Kernels* avx512_kernels();
const Kernels* avx2_kernels();
const Kernels* neon_kernels();

// Rounds `value` to `dtype`, and makes it element `i` of `out`.
void store_value(float value, Dtype dtype, void* out, size_t i);
// The scalar to_float for values [first, count), with which the others finish a row.
void finish_to_float(const uint8_t* in, size_t first, size_t count, const Affine& affine,
                     Dtype dtype, void* out);

}  // namespace pyshard::image
