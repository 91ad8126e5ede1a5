// A pixel depends on its left neighbour, so a row cannot be vectorised along its length. Instead,
// a vector holds one pixel from each of four rows, and each row runs one pixel behind the row
// above.
#include "image/codecs/png_filters.h"

#include <array>
#include <cstring>
#include <utility>

#include "image/kernels/vectorize.h"

namespace pyshard::image {
namespace {

// Four pixels, each padded to four bytes.
using Bytes = uint8_t __attribute__((vector_size(16)));
using Lanes = uint32_t __attribute__((vector_size(16)));
using Block = std::array<Bytes, kUnfilterRows>;

template <int... kIndices, typename Vector>
Vector shuffle(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndices...);
#else  // GCC 11 lacks that builtin.
  return __builtin_shuffle(a, b, Vector{kIndices...});
#endif
}

template <int... kIndices>
Bytes shuffle_lanes(Bytes a, Bytes b) {
  return reinterpret_cast<Bytes>(
      shuffle<kIndices...>(reinterpret_cast<Lanes>(a), reinterpret_cast<Lanes>(b)));
}

Block transposed(const Block& block) {
  const Bytes a = shuffle_lanes<0, 4, 1, 5>(block[0], block[1]);
  const Bytes b = shuffle_lanes<2, 6, 3, 7>(block[0], block[1]);
  const Bytes c = shuffle_lanes<0, 4, 1, 5>(block[2], block[3]);
  const Bytes d = shuffle_lanes<2, 6, 3, 7>(block[2], block[3]);
  return {shuffle_lanes<0, 1, 4, 5>(a, c), shuffle_lanes<2, 3, 6, 7>(a, c),
          shuffle_lanes<0, 1, 4, 5>(b, d), shuffle_lanes<2, 3, 6, 7>(b, d)};
}

template <int kChannels, int... kIndices>
Bytes load_pixels(const uint8_t* at, std::integer_sequence<int, kIndices...> /*indices*/) {
  const auto bytes = load<Bytes>(at);
  return shuffle<(kIndices / 4 * kChannels + kIndices % 4)...>(bytes, bytes);
}

template <int kChannels, int... kIndices>
void store_pixels(Bytes pixels, uint8_t* at, std::integer_sequence<int, kIndices...> /*indices*/) {
  const Bytes bytes =
      shuffle<((kIndices / kChannels * 4 + kIndices % kChannels) % 16)...>(pixels, pixels);
  std::memcpy(at, &bytes, sizeof bytes);
}

Bytes min(Bytes a, Bytes b) { return a < b ? a : b; }
Bytes max(Bytes a, Bytes b) { return a > b ? a : b; }

// PNG's Paeth predictor picks the first of left, above and corner that is nearest to
// left + above - corner. That is the corner if it lies in the middle third between the other two,
// and otherwise the one further from it.
Bytes paeth(Bytes left, Bytes above, Bytes corner) {
  const Bytes low = min(left, above);
  const Bytes high = max(left, above);
  const Bytes to_low = corner - min(corner, low);
  const Bytes to_high = max(corner, high) - corner;
  const Bytes nearer = min(to_low, to_high);
  const Bytes excess = max(to_low, to_high) - nearer;
  const Bytes further = nearer == to_low ? high : low;
  return min(nearer, excess) == nearer ? further : corner;
}

// Unfilters four rows, or fewer followed by copies of the last.
template <int kChannels, bool kAverages>
void unfilter_rows(const std::array<const uint8_t*, kUnfilterRows>& filtered, Pixels out) {
  constexpr auto kIndices = std::make_integer_sequence<int, sizeof(Bytes)>();
  const auto rows_with = [&](auto wanted) {
    Lanes mask{};
    for (int y = 0; y < kUnfilterRows; ++y) mask[y] = wanted(filtered[y][0]) ? ~0U : 0;
    return reinterpret_cast<Bytes>(mask);
  };
  // With zeros for the neighbours that they ignore, the simpler filters are cases of Paeth's.
  const Bytes use_left = rows_with([](int filter) { return filter == kLeft || filter == kPaeth; });
  const Bytes use_above =
      rows_with([](int filter) { return filter == kAbove || filter == kPaeth; });
  const Bytes use_corner = use_left & use_above;
  const Bytes use_average = rows_with([](int filter) { return filter == kAverage; });

  std::array<const uint8_t*, kUnfilterRows> from;
  for (ptrdiff_t y = 0; y < kUnfilterRows; ++y) from[y] = filtered[y] + 1 - y * kChannels;
  Bytes left{};
  Bytes corner{};
  const auto next = [&](Bytes residuals, Bytes upper) {
    const Bytes above = shuffle_lanes<3, 4, 5, 6>(upper, left);
    if constexpr (kAverages) residuals += ((left & above) + ((left ^ above) >> 1)) & use_average;
    left = residuals + paeth(left & use_left, above & use_above, corner & use_corner);
    corner = above;
    return left;
  };
  const auto unfilter_block = [&](ptrdiff_t x, auto is_first) {
    Block block;
    for (int y = 0; y < kUnfilterRows; ++y) {
      block[y] = load_pixels<kChannels>(from[y] + x, kIndices);
      // Pixels to the left of the image are zero.
      if (is_first) block[y] &= reinterpret_cast<Bytes>(Lanes{0, 1, 2, 3} >= unsigned(y));
    }
    block = transposed(block);
    const Bytes upper = load_pixels<kChannels>(out.row(-1) + x, kIndices);
    block[0] = next(block[0], shuffle_lanes<0, 0, 0, 0>(upper, upper));
    block[1] = next(block[1], shuffle_lanes<1, 1, 1, 1>(upper, upper));
    block[2] = next(block[2], shuffle_lanes<2, 2, 2, 2>(upper, upper));
    block[3] = next(block[3], upper);
    block = transposed(block);
    for (int y = 0; y < kUnfilterRows; ++y) {
      store_pixels<kChannels>(block[y], out.data + y * (out.stride - kChannels) + x, kIndices);
    }
  };
  constexpr ptrdiff_t kStep = ptrdiff_t{4} * kChannels;
  const ptrdiff_t end = ptrdiff_t{out.size.width + kUnfilterRows - 1} * kChannels;
  unfilter_block(0, std::true_type());
  for (ptrdiff_t x = kStep; x < end; x += kStep) unfilter_block(x, std::false_type());
}

template <int kChannels>
void unfilter_all(const uint8_t* filtered, ptrdiff_t filtered_stride, const Pixels& out) {
  const int height = out.size.height;
  const size_t bytes = out.row_bytes();
  for (int y = 0; y < height;) {
    const uint8_t* const row = filtered + y * filtered_stride;
    if (row[0] == kNone || row[0] == kAbove) {
      const uint8_t mask = row[0] == kAbove ? 255 : 0;
      const uint8_t* const upper = out.row(y - 1);
      uint8_t* const to = out.row(y++);
      for (size_t x = 0; x < bytes; x += sizeof(Bytes)) {
        const Bytes sum = load<Bytes>(row + 1 + x) + (load<Bytes>(upper + x) & mask);
        std::memcpy(to + x, &sum, sizeof sum);
      }
      continue;
    }
    std::array<const uint8_t*, kUnfilterRows> rows;
    bool averages = false;
    for (int i = 0; i < kUnfilterRows; ++i) {
      rows[i] = row + std::min(i, height - 1 - y) * filtered_stride;
      averages |= rows[i][0] == kAverage;
    }
    const Pixels part = out.crop({y, 0, kUnfilterRows, out.size.width});
    averages ? unfilter_rows<kChannels, true>(rows, part)
             : unfilter_rows<kChannels, false>(rows, part);
    y += kUnfilterRows;
  }
}

}  // namespace

void unfilter(const uint8_t* filtered, ptrdiff_t filtered_stride, const Pixels& out) {
  vectorized([&] {
    if (out.channels == 1) unfilter_all<1>(filtered, filtered_stride, out);
    if (out.channels == 2) unfilter_all<2>(filtered, filtered_stride, out);
    if (out.channels == 3) unfilter_all<3>(filtered, filtered_stride, out);
    if (out.channels == 4) unfilter_all<4>(filtered, filtered_stride, out);
  });
}

}  // namespace pyshard::image
