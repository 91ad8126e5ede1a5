#include "image/ops/box_blur.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "image/kernels/vectorize.h"

namespace pyshard::image {
namespace {

// A box with soft ends (Gwosdek et al., "Theoretical Foundations of Gaussian Convolution by
// Extended Box Filtering"), in Pillow's precision: weights have 24 fractional bits.
class Box {
 public:
  // With a third of the Gaussian's variance.
  explicit Box(float sigma) {
    const float variance = sigma * sigma / 3;
    const auto length = static_cast<float>(std::sqrt(12.0 * variance + 1));
    const auto whole = static_cast<float>(std::floor((length - 1.0) / 2));
    const float part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) /
                       (6 * (variance - (whole + 1) * (whole + 1)));
    const float radius = whole + part;
    reach_ = static_cast<int>(radius) + 1;
    inner_ = static_cast<uint32_t>(0x1p24F / (2 * radius + 1));
    ends_ = ((1U << 24) - (2 * reach_ - 1) * inner_) / 2;
  }

  int reach() const { return reach_; }

  // Blurs `count` levels, whose neighbours are in the lines `at(-reach())` to `at(reach())`.
  template <typename At>
  void blur(At at, size_t count, uint32_t* __restrict sums, uint8_t* __restrict out) const {
    const uint8_t* centre = at(0);
    std::copy_n(centre, count, sums);
    for (int k = 1; k < reach_; ++k) {
      const uint8_t* before = at(-k);
      const uint8_t* after = at(k);
      for (size_t i = 0; i < count; ++i) sums[i] += before[i] + after[i];
    }
    const uint8_t* first = at(-reach_);
    const uint8_t* last = at(reach_);
    const uint32_t inner = inner_;
    const uint32_t ends = ends_;
    for (size_t i = 0; i < count; ++i) {
      out[i] =
          static_cast<uint8_t>((sums[i] * inner + (first[i] + last[i]) * ends + (1U << 23)) >> 24);
    }
  }

 private:
  int reach_;
  uint32_t inner_;
  uint32_t ends_;
};

}  // namespace

void blur_as_pillow(const Pixels& pixels, float radius, const Pixels& spare) {
  const Box box(radius);
  const size_t bytes = pixels.row_bytes();
  const ptrdiff_t channels = pixels.channels;
  const int height = pixels.size.height;
  const int width = pixels.size.width;
  std::vector<uint32_t> sums(bytes);
  std::vector<uint8_t> padded(bytes + 2 * channels * box.reach());
  const auto column = [&](int x) { return padded.data() + (box.reach() + x) * channels; };
  vectorized([&] {
    for (int y = 0; y < height; ++y) {
      for (int pass = 0; pass < 3; ++pass) {
        std::copy_n(pass == 0 ? pixels.row(y) : spare.row(y), bytes, column(0));
        for (int k = 1; k <= box.reach(); ++k) {
          std::copy_n(column(0), channels, column(-k));
          std::copy_n(column(width - 1), channels, column(width - 1 + k));
        }
        box.blur(column, bytes, sums.data(), spare.row(y));
      }
    }
    for (int pass = 0; pass < 3; ++pass) {
      const Pixels& from = pass == 1 ? pixels : spare;
      const Pixels& to = pass == 1 ? spare : pixels;
      for (int y = 0; y < height; ++y) {
        const auto row = [&](int k) { return from.row(std::clamp(y + k, 0, height - 1)); };
        box.blur(row, bytes, sums.data(), to.row(y));
      }
    }
  });
}

}  // namespace pyshard::image
