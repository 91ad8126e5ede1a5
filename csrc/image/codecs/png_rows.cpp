#include "image/codecs/png_rows.h"

#include <libdeflate.h>

#include <cstring>
#include <memory>

#include "base/at_exit.h"
#include "image/kernels/vectorize.h"

namespace pyshard::image {
namespace {

enum Filter : uint8_t { kNone, kLeft, kAbove, kAverage, kPaeth };

constexpr size_t kMostBytes = size_t{256} << 20;  // libpng needs room only for the crop's rows.
constexpr size_t kFraming = 12;                   // A chunk's length, type and checksum.

uint32_t big_endian(const char* at) { return __builtin_bswap32(load<uint32_t>(at)); }

// The bodies of the IDAT chunks. Empty if one is cut or damaged.
std::string_view join_bodies(std::string_view chunks, Buffer& buffer) {
  char* const first = buffer.reserve_chars(chunks.size());
  char* out = first;
  while (chunks.size() >= kFraming && chunks.substr(4, 4) == "IDAT") {
    const size_t length = big_endian(chunks.data());
    if (length > chunks.size() - kFraming ||
        libdeflate_crc32(0, &chunks[4], 4 + length) != big_endian(&chunks[8 + length])) {
      return {};
    }
    out = std::copy_n(&chunks[8], length, out);
    chunks.remove_prefix(kFraming + length);
  }
  return {first, out};
}

bool inflate(std::string_view chunks, uint8_t* out, size_t bytes) {
  thread_local const std::unique_ptr<libdeflate_decompressor, void (*)(libdeflate_decompressor*)>
      inflater(libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  thread_local Buffer joined;
  const AtExit trimming([] { joined.trim(); });
  const std::string_view stream = join_bodies(chunks, joined);
  return inflater && libdeflate_zlib_decompress(inflater.get(), stream.data(), stream.size(), out,
                                                bytes, nullptr) == LIBDEFLATE_SUCCESS;
}

// A pixel's channels. Each pixel waits for its left neighbour, so there is no more to do at once.
using Pixel = int16_t __attribute__((vector_size(16)));
using PixelBytes = uint8_t __attribute__((vector_size(16)));

Pixel load_pixel(const uint8_t* at) {
  using Words = uint32_t __attribute__((vector_size(16)));
  const auto bytes = reinterpret_cast<PixelBytes>(Words{load<uint32_t>(at)});
  return reinterpret_cast<Pixel>(__builtin_shufflevector(bytes, PixelBytes{}, 0, 16, 1, 17, 2, 18,
                                                         3, 19, 4, 20, 5, 21, 6, 22, 7, 23));
}

template <size_t kBytes>
void store_pixel(Pixel pixel, uint8_t* at) {
  const auto wide = reinterpret_cast<PixelBytes>(pixel);
  const auto bytes =
      __builtin_shufflevector(wide, wide, 0, 2, 4, 6, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
  std::memcpy(at, &bytes, kBytes);
}

// Of left, above and corner, the first that is nearest to left + above - corner. For a given above
// and corner, the lefts that lose are one range, whose ends don't have to wait for the left pixel.
Pixel paeth(Pixel left, Pixel above, Pixel corner) {
  const Pixel rise = above - corner;
  const Pixel far = corner - 2 * rise;
  const Pixel low = above < far ? above : far;
  const Pixel high = above < far ? far : above;
  const Pixel towards_above = rise > 0 ? 2 * (left - corner) + rise : 2 * (corner - left) - rise;
  const Pixel other = towards_above >= 0 ? above : corner;
  return ((left > low) & (left < high)) != 0 ? other : left;
}

template <size_t kBytes, typename Predict>
void add_predictions(uint8_t* row, const uint8_t* upper, size_t bytes, Predict predict) {
  Pixel left{};
  Pixel corner{};
  Pixel next = load_pixel(row);
  for (size_t x = 0; x < bytes; x += kBytes) {
    const Pixel above = load_pixel(upper + x);
    left = (next + predict(left, above, corner)) & 255;
    corner = above;
    next = load_pixel(row + x + kBytes);
    store_pixel<kBytes>(left, row + x);
  }
}

template <size_t kBytes>
void unfilter(uint8_t* __restrict row, const uint8_t* __restrict upper, size_t bytes) {
  switch (row[-1]) {
    case kLeft:
      return add_predictions<kBytes>(row, upper, bytes,
                                     [](Pixel left, Pixel, Pixel) { return left; });
    case kAbove:
      for (size_t x = 0; x < bytes; ++x) row[x] += upper[x];
      return;
    case kAverage:
      return add_predictions<kBytes>(
          row, upper, bytes, [](Pixel left, Pixel above, Pixel) { return (left + above) >> 1; });
    case kPaeth:
      return add_predictions<kBytes>(row, upper, bytes, [](Pixel left, Pixel above, Pixel corner) {
        return paeth(left, above, corner);
      });
    default:
      return;
  }
}

}  // namespace

std::optional<Pixels> read_png_rows(std::string_view chunks, Size size, int pixel_bits, Rect region,
                                    Buffer& buffer) {
  const auto bytes_of = [&](int pixels) { return (size_t{1} * pixels * pixel_bits + 7) / 8; };
  const size_t stride = 1 + bytes_of(size.width);  // Each row starts with its filter.
  if (stride * size.height > kMostBytes) return std::nullopt;
  // Zeros stand for the row above the first.
  uint8_t* const zeros = buffer.reserve(stride * (size.height + 1));
  std::memset(zeros, 0, stride);
  if (!inflate(chunks, zeros + stride, stride * size.height)) return std::nullopt;

  const Pixels rows{zeros + stride + 1, size, divide_up(pixel_bits, 8),
                    static_cast<ptrdiff_t>(stride)};
  int first = 0;
  for (int y = 0; y < size.height; ++y) {
    const uint8_t filter = rows.row(y)[-1];
    if (filter > kPaeth) return std::nullopt;
    if (filter <= kLeft && y <= region.top) first = y;
  }
  const size_t bytes = bytes_of(region.right());
  vectorized([&] {
    for (int y = first; y < region.bottom(); ++y) {
      if (rows.channels == 1) unfilter<1>(rows.row(y), rows.row(y - 1), bytes);
      if (rows.channels == 2) unfilter<2>(rows.row(y), rows.row(y - 1), bytes);
      if (rows.channels == 3) unfilter<3>(rows.row(y), rows.row(y - 1), bytes);
      if (rows.channels == 4) unfilter<4>(rows.row(y), rows.row(y - 1), bytes);
    }
  });
  return rows;
}

}  // namespace pyshard::image
