#include "image/codecs/png_rows.h"

#include <cstring>

#include "base/at_exit.h"
#include "image/codecs/png_chunks.h"
#include "image/codecs/png_filters.h"
#include "image/codecs/png_inflate.h"

namespace pyshard::image {
namespace {

constexpr size_t kMostBytes = size_t{256} << 20;  // libpng needs room only for the crop's rows.

bool inflate(std::string_view chunks, std::span<uint8_t> out, bool all) {
  thread_local Buffer joined;
  const AtExit trimming([] { joined.trim(); });
  const auto stream = join_png_data(chunks, kInflateSlack, joined);
  return all ? inflate_all(stream, out) : inflate_start(stream, out);
}

}  // namespace

std::optional<Pixels> read_png_rows(std::string_view chunks, Size size, int pixel_bits, Rect region,
                                    Buffer& buffer) {
  const auto bytes_of = [&](int pixels) { return (ptrdiff_t{pixels} * pixel_bits + 7) / 8; };
  const int height = region.bottom();
  const int channels = divide_up(pixel_bits, 8);
  const ptrdiff_t filtered_stride = 1 + bytes_of(size.width);  // Each row starts with its filter.
  const ptrdiff_t stride = bytes_of(size.width) + kUnfilterPadding;

  // The filtered rows lie at the end of the buffer. The results start at its beginning, after a row
  // for the one above the first, and overwrite only filtered rows that are no longer needed.
  const size_t bytes = stride * (1 + height + kUnfilterRows);
  if (bytes > kMostBytes) return std::nullopt;
  uint8_t* const memory = buffer.reserve(bytes + kInflateSlack);
  const std::span filtered = std::span(memory, bytes).last(filtered_stride * height);
  if (!inflate(chunks, filtered, height == size.height)) return std::nullopt;

  int first = 0;
  for (int y = 0; y < height; ++y) {
    const uint8_t filter = filtered[y * filtered_stride];
    if (filter > kPaeth) return std::nullopt;
    if (filter <= kLeft && y <= region.top) first = y;
  }
  const Pixels rows{memory + stride, {height, region.right()}, channels, stride};
  const Size needed{height - first, static_cast<int>(bytes_of(region.right()) / channels)};
  std::memset(rows.row(first - 1), 0, stride);
  unfilter(&filtered[first * filtered_stride], filtered_stride,
           {rows.row(first), needed, channels, stride});
  return rows;
}

}  // namespace pyshard::image
