// The arithmetic of JPEG's inverse DCT, as libjpeg's accurate integer method has it. That method
// only multiplies and adds until it rounds at the end of each pass, so it equals these matrices.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace pyshard::image {

inline constexpr int kBlockSide = 8;
inline constexpr int kBlockValues = kBlockSide * kBlockSide;

// A block is laid out for instructions that multiply and add pairs. The frequencies come in this
// order in both directions: first 8 pairs with vertical frequencies 0 and 4, and so on.
inline constexpr std::array<int, kBlockSide> kFrequencies{0, 4, 2, 6, 1, 3, 5, 7};

// `v` and `u` count in that order.
constexpr int place_of(int v, int u) { return v / 2 * 16 + u * 2 + v % 2; }

// By the zigzag order in which a JPEG has the values.
inline constexpr auto kPlaceOfValue = [] {
  std::array<int, kBlockSide> rank{};
  for (int i = 0; i < kBlockSide; ++i) rank[kFrequencies[i]] = i;
  std::array<uint8_t, kBlockValues> places{};
  size_t count = 0;
  for (int diagonal = 0; diagonal < 2 * kBlockSide - 1; ++diagonal) {
    for (int i = 0; i <= diagonal; ++i) {
      const int v = diagonal % 2 == 1 ? i : diagonal - i;
      if (v >= kBlockSide || diagonal - v >= kBlockSide) continue;
      places[count++] = static_cast<uint8_t>(place_of(rank[v], rank[diagonal - v]));
    }
  }
  return places;
}();

// The weights of the frequencies, in that order, in the first half of kSide pixels. The second half
// mirrors it, with the odd frequencies negated. The vertical pass comes first.
template <int kSide>
struct Basis;

template <>
struct Basis<8> {
  static constexpr int kFirstShift = 11;
  static constexpr int kWeights[4][kBlockSide] = {
      {8192, 8192, 10703, 4433, 11363, 9633, 6437, 2260},
      {8192, -8192, 4433, -10704, 9633, -2259, -11362, -6436},
      {8192, -8192, -4433, 10704, 6437, -11362, 2261, 9633},
      {8192, 8192, -10703, -4433, 2260, -6436, 9633, -11363}};
};

template <>
struct Basis<4> {
  static constexpr int kFirstShift = 12;
  static constexpr int kWeights[2][kBlockSide] = {
      {16384, 0, 15137, -6270, 20995, 7373, -4926, -4176},
      {16384, 0, -15137, 6270, 8697, -17799, 11893, -1730}};
};

template <>
struct Basis<2> {
  static constexpr int kFirstShift = 13;
  static constexpr int kWeights[1][kBlockSide] = {{32768, 0, 0, 0, 29692, -10426, 6967, -5906}};
};

template <int kSide>
inline constexpr int kSecondShift = Basis<kSide>::kFirstShift + 7;

// No picture has a block in which the magnitudes of one horizontal frequency add up to more, but
// for the error of quantisation. Up to here nothing overflows, in these kernels or in libjpeg's.
inline constexpr int kLargestColumn = 2900;

// Blocks of one component that lie side by side in the picture, at equal distances.
struct BlockRow {
  const int16_t* values;
  size_t value_step;
  size_t count;
  const int16_t* quantisation;  // Laid out as a block.
  int side;                     // The pixels that each becomes: 8, 4 or 2.
  uint8_t* out;
  size_t out_step;
  ptrdiff_t out_stride;
};

}  // namespace pyshard::image
