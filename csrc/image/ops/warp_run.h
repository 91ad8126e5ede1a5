// Warps work on a run of an output row at a time. Places are computed in one vectorised loop, the
// pixels there are fetched as 32-bit words, and further vectorised loops mix each channel.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "image/core/colour.h"
#include "image/kernels/vectorize.h"

namespace pyshard::image::warping {

static_assert(std::endian::native == std::endian::little);

inline constexpr int kRun = 64;
template <typename T>
using Run = std::array<T, kRun>;
using Words = Run<uint32_t>;

inline uint32_t word_of(Colour colour) { return colour[0] | colour[1] << 8 | colour[2] << 16; }
inline int level_of(uint32_t word, int channel) {
  return static_cast<int>(word >> (8 * channel) & 255);
}

// The pixels `down` and `across` from the given ones, or the nearest that the image has.
inline void fetch(const Pixels& in, const Run<int>& rows, const Run<int>& columns, int down,
                  int across, int count, Words& words) {
  const auto stride = static_cast<uint32_t>(in.stride);
  const auto [height, width] = in.size;
  const int channels = in.channels;
  Words offsets;
  for (int i = 0; i < count; ++i) {
    offsets[i] = std::min(std::max(rows[i] + down, 0), height - 1) * stride +
                 std::min(std::max(columns[i] + across, 0), width - 1) * channels;
  }
  const uint8_t* data = in.data;
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i) words[i] = load<uint32_t>(data + offsets[i]);
}

// Calls `make(row, first column, count, words)` for each run, and stores the words.
template <typename Make>
void for_runs(const Pixels& image, const Make& make) {
  vectorized([&] {
    const Pixels out = image;
    Words words;
    for (int y = 0; y < out.size.height; ++y) {
      for (int x = 0; x < out.size.width; x += kRun) {
        const int count = std::min(kRun, out.size.width - x);
        make(y, x, count, words);
        uint8_t* to = out.at(y, x);
        if (out.channels == 1) {
          for (int i = 0; i < count; ++i) to[i] = static_cast<uint8_t>(words[i]);
          continue;
        }
        // The fourth byte lands where the next pixel will, or in the buffer's slack.
#pragma GCC unroll 4
        for (int i = 0; i < count; ++i) std::memcpy(to + ptrdiff_t{3} * i, &words[i], 4);
      }
    }
  });
}

// `place(row, first column, count, rows, columns)` says which pixels a run shows.
template <typename Place>
void pick(const Pixels& in, Colour fill, const Pixels& out, const Place& place) {
  for_runs(out, [&](int y, int x, int count, Words& words) {
    Run<int> rows;
    Run<int> columns;
    place(y, x, count, rows, columns);
    fetch(in, rows, columns, 0, 0, count, words);
    const uint32_t outside = word_of(fill);
    const auto height = static_cast<unsigned>(in.size.height);
    const auto width = static_cast<unsigned>(in.size.width);
    for (int i = 0; i < count; ++i) {
      const uint32_t word = static_cast<unsigned>(rows[i]) < height ? words[i] : outside;
      words[i] = static_cast<unsigned>(columns[i]) < width ? word : outside;
    }
  });
}

}  // namespace pyshard::image::warping
