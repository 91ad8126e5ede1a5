// The sampling of torchvision on tensors: a grid from -1 to 1 in single precision, and then
// grid_sample. Its rounding picks the nearest pixel, so the order of operations is torch's.
#include <cmath>

#include "image/ops/warp.h"
#include "image/ops/warp_run.h"

namespace pyshard::image {
namespace {

using namespace warping;

class Grid {
 public:
  Grid(Matrix m, Size in, Size out) : affine_(is_affine(m)), in_(in) {
    const Point half = centre_of(in);
    if (affine_) {  // Then both images' points count from their centres.
      const Point middle = centre_of(out);
      const auto [x, y] = mapped(m, middle[0], middle[1]);
      m[2] = x - half[0];
      m[5] = y - half[1];
      origin_ = {static_cast<float>(0.5 - middle[0]), static_cast<float>(0.5 - middle[1])};
    }
    for (size_t k = 0; k < m.size(); ++k) {
      m_[k] = static_cast<float>(m[k]) / static_cast<float>(k < 6 ? half[k / 3] : 1);
    }
  }

  // In pixels, from the centre of the first, and no further than just outside.
  void places(int row, int first, int count, Run<float>& xs, Run<float>& ys) const {
    const auto m = m_;
    const float y = static_cast<float>(row) + origin_[1];
    const auto x = [first, origin = origin_[0]](int i) {
      return static_cast<float>(first + i) + origin;
    };
    for (int i = 0; i < count; ++i) {
      xs[i] = x(i) * m[0] + y * m[1] + m[2];
      ys[i] = x(i) * m[3] + y * m[4] + m[5];
    }
    for (int i = 0; i < (affine_ ? 0 : count); ++i) {
      const float depth = x(i) * m[6] + y * m[7] + 1;
      xs[i] = xs[i] / depth - 1;
      ys[i] = ys[i] / depth - 1;
    }
    const auto in_pixels = [count](Run<float>& places, float size) {
      for (int i = 0; i < count; ++i) {
        const float place = std::fma(places[i] + 1, size / 2, -0.5F);
        const float above = place > -2 ? place : -2;
        places[i] = place < size + 1 ? above : -2;
      }
    };
    in_pixels(xs, static_cast<float>(in_.width));
    in_pixels(ys, static_cast<float>(in_.height));
  }

  void nearest(int row, int first, int count, Run<int>& rows, Run<int>& columns) const {
    Run<float> xs;
    Run<float> ys;
    places(row, first, count, xs, ys);
    for (int i = 0; i < count; ++i) {
      columns[i] = static_cast<int>(std::nearbyint(xs[i]));
      rows[i] = static_cast<int>(std::nearbyint(ys[i]));
    }
  }

 private:
  bool affine_;
  Size in_;
  std::array<float, 2> origin_{0.5F, 0.5F};
  std::array<float, 8> m_{};
};

// `finish(value, cover, fill)` gives a level. `cover` is the share of the taps that lie inside.
template <typename Finish>
void interpolate(const Pixels& in, const Grid& grid, Colour fill, const Pixels& out,
                 Finish finish) {
  for_runs(out, [&](int y, int x, int count, Words& words) {
    Run<float> xs;
    Run<float> ys;
    grid.places(y, x, count, xs, ys);
    Run<int> rows;
    Run<int> columns;
    std::array<Run<float>, 4> weights;
    Run<float> cover;
    const Size size = in.size;
    const auto inside = [](int place, int side, float weight) {
      return static_cast<unsigned>(place) < static_cast<unsigned>(side) ? weight : 0;
    };
    for (int i = 0; i < count; ++i) {
      const float left = std::floor(xs[i]);
      const float top = std::floor(ys[i]);
      columns[i] = static_cast<int>(left);
      rows[i] = static_cast<int>(top);
      const float first = inside(columns[i], size.width, 1 - (xs[i] - left));
      const float second = inside(columns[i] + 1, size.width, xs[i] - left);
      const float upper = inside(rows[i], size.height, 1 - (ys[i] - top));
      const float lower = inside(rows[i] + 1, size.height, ys[i] - top);
      weights[0][i] = upper * first;
      weights[1][i] = upper * second;
      weights[2][i] = lower * first;
      weights[3][i] = lower * second;
      cover[i] = weights[0][i] + weights[1][i] + weights[2][i] + weights[3][i];
    }
    std::array<Words, 4> taps;
    for (int k = 0; k < 4; ++k) fetch(in, rows, columns, k / 2, k % 2, count, taps[k]);
    words.fill(0);
    for (int c = 0; c < in.channels; ++c) {
      const auto outside = static_cast<float>(fill[c]);
      for (int i = 0; i < count; ++i) {
        float value = 0;
        for (int k = 0; k < 4; ++k) {
          value = std::fma(static_cast<float>(level_of(taps[k][i], c)), weights[k][i], value);
        }
        words[i] |= static_cast<int>(std::nearbyint(finish(value, cover[i], outside))) << (8 * c);
      }
    }
  });
}

}  // namespace

void for_nearest_in_torch(const Matrix& matrix, Size in, Size out,
                          const std::function<void(Places, Places)>& use) {
  const Grid grid(matrix, in, out);
  Run<int> rows;
  Run<int> columns;
  const auto most = static_cast<int>(rows.size());
  for (int y = 0; y < out.height; ++y) {
    for (int x = 0; x < out.width; x += most) {
      const int count = std::min(most, out.width - x);
      vectorized([&] { grid.nearest(y, x, count, rows, columns); });
      use(Places(rows).first(count), Places(columns).first(count));
    }
  }
}

void warp_as_torch(const Pixels& in, const Matrix& matrix, const Style& style, const Pixels& out) {
  const Grid grid(matrix, in.size, out.size);
  const Colour fill = style.fill.value_or(Colour{});
  if (style.interpolation != Interpolation::kBilinear) {
    return pick(in, fill, out, [&](int y, int x, int count, Run<int>& rows, Run<int>& columns) {
      grid.nearest(y, x, count, rows, columns);
    });
  }
  if (!style.fill) {
    interpolate(in, grid, fill, out, [](float value, float, float) { return value; });
  } else if (style.arithmetic == Arithmetic::kTorchV1) {
    interpolate(in, grid, fill, out, [](float value, float cover, float outside) {
      return value * cover + (1 - cover) * outside;
    });
  } else {
    interpolate(in, grid, fill, out, [](float value, float cover, float outside) {
      return (value - outside) * cover + outside;
    });
  }
}

}  // namespace pyshard::image
