#include <algorithm>
#include <cstdlib>

#include "base/bytes.h"
#include "image/kernels/jpeg.h"

namespace pyshard::image::scalar {
namespace {

using Line = std::array<int, kBlockSide>;

template <int kSide>
int pixel_of(const Line& frequencies, int pixel, int shift) {
  const bool mirrored = pixel >= kSide / 2;
  const auto& weights = Basis<kSide>::kWeights[mirrored ? kSide - 1 - pixel : pixel];
  int sum = 1 << (shift - 1);
  for (int i = 0; i < kBlockSide; ++i) {
    sum += frequencies[i] * (mirrored && kFrequencies[i] % 2 == 1 ? -weights[i] : weights[i]);
  }
  return sum >> shift;
}

uint8_t level(int value) { return static_cast<uint8_t>(std::clamp(value, 0, 255)); }

template <int kSide>
bool transform(const int16_t* values, const int16_t* quantisation, uint8_t* out, ptrdiff_t stride) {
  std::array<Line, kSide> rows;
  for (int u = 0; u < kBlockSide; ++u) {
    Line column;
    int magnitudes = 0;
    for (int v = 0; v < kBlockSide; ++v) {
      column[v] = static_cast<int16_t>(values[place_of(v, u)] * quantisation[place_of(v, u)]);
      magnitudes += std::abs(column[v]);
    }
    if (magnitudes > kLargestColumn) return false;
    for (int y = 0; y < kSide; ++y) {
      rows[y][u] = pixel_of<kSide>(column, y, Basis<kSide>::kFirstShift);
    }
  }
  for (int y = 0; y < kSide; ++y, out += stride) {
    for (int x = 0; x < kSide; ++x) {
      out[x] = level(pixel_of<kSide>(rows[y], x, kSecondShift<kSide>) + 128);
    }
  }
  return true;
}

}  // namespace

uint8_t* unstuff(std::string_view& rest, uint8_t* out) {
  while (true) {
    const size_t plain = std::min(rest.find('\xff'), rest.size());
    out = std::copy_n(unsigned_data(rest), plain, out);
    rest.remove_prefix(plain);
    if (rest.size() < 2 || rest[1] != 0) return out;
    *out++ = 0xff;
    rest.remove_prefix(2);
  }
}

bool inverse_dct(const BlockRow& row) {
  const auto one = row.side == 8 ? transform<8> : (row.side == 4 ? transform<4> : transform<2>);
  for (size_t i = 0; i < row.count; ++i) {
    if (!one(row.values + i * row.value_step, row.quantisation, row.out + i * row.out_step,
             row.out_stride)) {
      return false;
    }
  }
  return true;
}

void ycbcr_to_rgb(const uint8_t* y, const uint8_t* cb, const uint8_t* cr, size_t count,
                  uint8_t* out) {
  constexpr int kHalf = 1 << 15;
  for (size_t x = 0; x < count; ++x) {
    const int blue = cb[x] - 128;
    const int red = cr[x] - 128;
    *out++ = level(y[x] + ((91881 * red + kHalf) >> 16));
    *out++ = level(y[x] + ((-22554 * blue - 46802 * red + kHalf) >> 16));
    *out++ = level(y[x] + ((116130 * blue + kHalf) >> 16));
  }
}

}  // namespace pyshard::image::scalar
