// On a PIL image the hue shift goes through 8-bit HSV. One step of hue moves a channel by up to six
// levels, so the mix of single and double precision here is Pillow's, and decides ties as it does.
// On a tensor it goes through floats. The loops work on planes and without branches, so that they
// vectorise.
#include <algorithm>
#include <array>
#include <cmath>

#include "image/kernels/vectorize.h"
#include "image/ops/adjust.h"

namespace pyshard::image {
namespace {

constexpr size_t kRun = 128;
using Planes = std::array<std::array<int, kRun>, 3>;

inline void to_hsv(Planes& planes, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const int red = planes[0][i];
    const int green = planes[1][i];
    const int blue = planes[2][i];
    const int most = std::max(red, std::max(green, blue));
    const int range = most - std::min(red, std::min(green, blue));
    // The sector of the largest channel, and the other two channels in the order of the wheel.
    const int sector = red == most ? 0 : (green == most ? 2 : 4);
    const int behind = red == most ? blue : (green == most ? red : green);
    const int ahead = red == most ? green : (green == most ? blue : red);
    const auto divisor = static_cast<float>(std::max(range, 1));
    const double from = static_cast<float>(most - behind) / divisor;
    const double to = static_cast<float>(most - ahead) / divisor;
    const double turns = static_cast<float>(sector + from - to) / 6.0 + 1.0;
    const auto hue = static_cast<float>(turns - static_cast<int>(turns));
    const float saturation = static_cast<float>(range) / static_cast<float>(std::max(most, 1));
    planes[0][i] = static_cast<int>(hue * 255.0);
    planes[1][i] = static_cast<int>(saturation * 255.0);
    planes[2][i] = most;
  }
}

// value * (1 - share / 255^2), rounded. The divisor is odd, so there are no ties.
inline int dimmed(int value, int share) {
  constexpr unsigned kWhole = 255 * 255;
  return static_cast<int>((static_cast<unsigned>(value) * (kWhole - share) + kWhole / 2) / kWhole);
}

// Each channel is the largest in two sectors, the smallest in two, and in between in two.
inline void set_levels(Planes& planes, size_t i, int sector, int least, int middle, int most) {
  const auto level = [&](int first_largest) {
    const int since = sector - first_largest + (sector < first_largest ? 6 : 0);
    const int lesser = static_cast<unsigned>(since - 3) < 2 ? least : middle;
    return since < 2 ? most : lesser;
  };
  planes[0][i] = level(5);
  planes[1][i] = level(1);
  planes[2][i] = level(3);
}

inline void to_rgb(Planes& planes, size_t count, int shift) {
  for (size_t i = 0; i < count; ++i) {
    const int sixths = ((planes[0][i] + shift) & 255) * 6;
    const int whole = static_cast<int>(static_cast<unsigned>(sixths) / 255);
    const int part = sixths - whole * 255;
    const int sector = whole == 6 ? 0 : whole;
    const int saturation = planes[1][i];
    const int most = planes[2][i];
    const int least = dimmed(most, saturation * 255);
    const int middle = dimmed(most, saturation * (sector % 2 == 1 ? part : 255 - part));
    set_levels(planes, i, sector, least, middle, most);
  }
}

template <bool kV2>
inline void shift_as_floats(Planes& planes, size_t count, float turns) {
  const auto share = [](int level) {
    return kV2 ? static_cast<float>(level) * (1.0F / 255) : static_cast<float>(level) / 255;
  };
  const auto level = [](float value) { return static_cast<int>(value * 255.999F); };
  const auto fraction = [](float value) { return value - std::floor(value); };
  for (size_t i = 0; i < count; ++i) {
    const float red = share(planes[0][i]);
    const float green = share(planes[1][i]);
    const float blue = share(planes[2][i]);
    const float most = std::max(red, std::max(green, blue));
    const float range = most - std::min(red, std::min(green, blue));
    const float saturation = range / (range == 0 ? 1 : most);
    const float start = red == most ? 0.0F : (green == most ? 2.0F : 4.0F);
    const float behind = red == most ? blue : (green == most ? red : green);
    const float ahead = red == most ? green : (green == most ? blue : red);
    const float divisor = range == 0 ? 1 : range;
    const float sixths = start + (most - behind) / divisor - (most - ahead) / divisor;
    const float hue = fraction((kV2 ? sixths * (1.0F / 6) : sixths / 6) + 1);

    const float shifted = fraction(hue + turns) * 6;
    const float part = fraction(shifted);
    const int whole = static_cast<int>(shifted);
    const float rising = kV2 ? saturation * part + (1 - saturation) : 1 - saturation * (1 - part);
    const float middle = (whole & 1) == 1 ? 1 - saturation * part : rising;
    set_levels(planes, i, whole == 6 ? 0 : whole, level(most * (1 - saturation)),
               level(most * middle), level(most));
  }
}

}  // namespace

void shift_hue(const Pixels& pixels, double turns, Arithmetic arithmetic) {
  if (pixels.channels == 1) return;
  const int shift = static_cast<int>(turns * 255);
  vectorized([&] {
    const size_t width = pixels.size.width;
    Planes planes;
    for (int y = 0; y < pixels.size.height; ++y) {
      for (size_t x = 0; x < width; x += kRun) {
        uint8_t* __restrict run = pixels.row(y) + 3 * x;
        const size_t count = std::min(kRun, width - x);
        for (size_t i = 0; i < count; ++i) {
          for (size_t c = 0; c < 3; ++c) planes[c][i] = run[3 * i + c];
        }
        if (arithmetic == Arithmetic::kPillow) {
          to_hsv(planes, count);
          to_rgb(planes, count, shift);
        } else if (arithmetic == Arithmetic::kTorchV1) {
          shift_as_floats<false>(planes, count, static_cast<float>(turns));
        } else {
          shift_as_floats<true>(planes, count, static_cast<float>(turns));
        }
        for (size_t i = 0; i < count; ++i) {
          for (size_t c = 0; c < 3; ++c) run[3 * i + c] = static_cast<uint8_t>(planes[c][i]);
        }
      }
    }
  });
}

}  // namespace pyshard::image
