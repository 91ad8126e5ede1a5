// The sampling of Pillow's Image.transform. It truncates, so only its own order of operations, in
// double precision, gives its levels.
#include <cmath>

#include "image/ops/warp.h"
#include "image/ops/warp_run.h"

namespace pyshard::image {
namespace {

using namespace warping;

// -1 outside [0, size), and for NaN.
inline double within(double place, int size) {
  const double above = place >= 0 ? place : -1;
  return place < size ? above : -1;
}

inline void places(const Matrix m, Size size, int row, int first, int count, Run<double>& xs,
                   Run<double>& ys) {
  const double y = row + 0.5;
  for (int i = 0; i < count; ++i) {
    const double x = first + i + 0.5;
    xs[i] = m[0] * x + m[1] * y + m[2];
    ys[i] = m[3] * x + m[4] * y + m[5];
  }
  for (int i = 0; i < (is_affine(m) ? 0 : count); ++i) {
    const double depth = m[6] * (first + i + 0.5) + m[7] * y + 1;
    xs[i] /= depth;
    ys[i] /= depth;
  }
  for (int i = 0; i < count; ++i) {
    xs[i] = within(xs[i], size.width);
    ys[i] = within(ys[i], size.height);
  }
}

bool suits_fixed_point(const Matrix& m, Size size) {
  const auto fits = [&](double x, double y) {
    return std::ranges::all_of(mapped(m, x, y), [](double at) { return std::abs(at) < 32768; });
  };
  return (m[1] != 0 || m[3] != 0) && fits(0, 0) && fits(size.width, 0) && fits(0, size.height) &&
         fits(size.width, size.height);
}

// Pillow steps through the input in 16.16 fixed point, and its rounding picks the pixels.
void pick_in_fixed_point(const Pixels& in, const Matrix& m, Colour fill, const Pixels& out) {
  const auto fixed = [](double value) {
    return static_cast<uint32_t>(static_cast<int64_t>(std::floor(value * 65536.0 + 0.5)));
  };
  const std::array f{fixed(m[0]), fixed(m[1]), fixed(m[2] + m[0] * 0.5 + m[1] * 0.5),
                     fixed(m[3]), fixed(m[4]), fixed(m[5] + m[3] * 0.5 + m[4] * 0.5)};
  pick(in, fill, out, [f](int y, int x, int count, Run<int>& rows, Run<int>& columns) {
    for (int i = 0; i < count; ++i) {
      columns[i] = static_cast<int32_t>(f[0] * (x + i) + f[1] * y + f[2]) >> 16;
      rows[i] = static_cast<int32_t>(f[3] * (x + i) + f[4] * y + f[5]) >> 16;
    }
  });
}

// Elsewhere it adds up its steps in floating point.
void pick_by_adding(const Pixels& in, const Matrix& m, Colour fill, const Pixels& out) {
  Point next_row{m[2] + m[1] * 0.5 + m[0] * 0.5, m[5] + m[4] * 0.5 + m[3] * 0.5};
  Point next{};
  pick(in, fill, out, [&](int /*y*/, int first, int count, Run<int>& rows, Run<int>& columns) {
    if (first == 0) {
      next = next_row;
      next_row = {next[0] + m[1], next[1] + m[4]};
    }
    Run<double> xs;
    Run<double> ys;
    auto [x, y] = next;
    for (int i = 0; i < count; ++i, x += m[0], y += m[3]) {
      xs[i] = x;
      ys[i] = y;
    }
    next = {x, y};
    const Size size = in.size;
    for (int i = 0; i < count; ++i) {
      columns[i] = static_cast<int>(within(xs[i], size.width));
      rows[i] = static_cast<int>(within(ys[i], size.height));
    }
  });
}

void pick_in_perspective(const Pixels& in, const Matrix& m, Colour fill, const Pixels& out) {
  pick(in, fill, out, [&](int y, int x, int count, Run<int>& rows, Run<int>& columns) {
    Run<double> xs;
    Run<double> ys;
    places(m, in.size, y, x, count, xs, ys);
    for (int i = 0; i < count; ++i) {
      columns[i] = static_cast<int>(xs[i]);
      rows[i] = static_cast<int>(ys[i]);
    }
  });
}

// Through one, two or four values, at `share` of the way between the middle two.
template <int kTaps, typename At>
inline double through(At at, double share) {
  if constexpr (kTaps == 1) {
    return at(0);
  } else if constexpr (kTaps == 2) {
    return at(0) + (at(1) - at(0)) * share;
  } else {
    const auto a = at(0), b = at(1), c = at(2), d = at(3);
    return b + share * (c - a + share * (2 * (a - b) + c - d + share * (b - a - c + d)));
  }
}

template <int kDown, int kAcross>
void interpolate(const Pixels& in, const Matrix& m, Colour fill, const Pixels& out) {
  for_runs(out, [&](int y, int x, int count, Words& words) {
    Run<double> xs;
    Run<double> ys;
    places(m, in.size, y, x, count, xs, ys);
    Run<int> rows;
    Run<int> columns;
    Run<int> nearest_edge;  // Negative outside.
    for (int i = 0; i < count; ++i) {
      nearest_edge[i] = static_cast<int>(xs[i]) | static_cast<int>(ys[i]);
      const double left = std::floor(xs[i] - 0.5);
      const double top = std::floor(ys[i] - 0.5);
      columns[i] = static_cast<int>(left);
      rows[i] = static_cast<int>(top);
      xs[i] = xs[i] - 0.5 - left;
      ys[i] = ys[i] - 0.5 - top;
    }
    std::array<std::array<Words, kAcross>, kDown> taps;
    for (int j = 0; j < kDown; ++j) {
      for (int k = 0; k < kAcross; ++k) {
        fetch(in, rows, columns, j - kDown / 4, k - kAcross / 4, count, taps[j][k]);
      }
    }
    words.fill(0);
    for (int c = 0; c < in.channels; ++c) {
      for (int i = 0; i < count; ++i) {
        const auto along = [&](int j) {
          const auto level = [&](int k) { return level_of(taps[j][k][i], c); };
          if constexpr (kAcross == 1) {
            return level(0);
          } else {
            return through<kAcross>(level, xs[i]);
          }
        };
        const int level = static_cast<int>(through<kDown>(along, ys[i]));
        words[i] |= std::min(std::max(level, 0), 255) << (8 * c);
      }
    }
    const uint32_t outside = word_of(fill);
    for (int i = 0; i < count; ++i) words[i] = nearest_edge[i] < 0 ? outside : words[i];
  });
}

// A shear or shift along one axis meets the pixels' centres on the other, where one tap will do.
template <int kTaps>
void interpolate(const Pixels& in, const Matrix& m, Colour fill, const Pixels& out) {
  if (is_affine(m) && m[3] == 0 && m[4] == 1 && m[5] == 0) {
    return interpolate<1, kTaps>(in, m, fill, out);
  }
  if (is_affine(m) && m[0] == 1 && m[1] == 0 && m[2] == 0) {
    return interpolate<kTaps, 1>(in, m, fill, out);
  }
  interpolate<kTaps, kTaps>(in, m, fill, out);
}

}  // namespace

void warp_as_pillow(const Pixels& in, const Matrix& matrix, const Style& style, const Pixels& out) {
  const Colour fill = style.fill.value_or(Colour{});
  if (style.interpolation == Interpolation::kBilinear) return interpolate<2>(in, matrix, fill, out);
  if (style.interpolation == Interpolation::kBicubic) return interpolate<4>(in, matrix, fill, out);
  if (!is_affine(matrix)) return pick_in_perspective(in, matrix, fill, out);
  if (suits_fixed_point(matrix, out.size)) return pick_in_fixed_point(in, matrix, fill, out);
  pick_by_adding(in, matrix, fill, out);
}

}  // namespace pyshard::image
