#include "image/geometry.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <string>

#include "base/error.h"
#include "image/core/orientation.h"

namespace pyshard::image {
namespace {

using Map = std::array<double, 9>;
constexpr Map kIdentity{1, 0, 0, 0, 1, 0, 0, 0, 1};

Map product(const Map& a, const Map& b) {
  Map c{};
  for (size_t i = 0; i < c.size(); ++i) {
    for (size_t k = 0; k < 3; ++k) c[i] += a[i / 3 * 3 + k] * b[3 * k + i % 3];
  }
  return c;
}

Map inverse(const Map& m) {
  const auto at = [&](size_t row, size_t column) { return m[row % 3 * 3 + column % 3]; };
  Map adjugate{};
  for (size_t i = 0; i < adjugate.size(); ++i) {
    const size_t r = i % 3;
    const size_t c = i / 3;
    adjugate[i] = at(r + 1, c + 1) * at(r + 2, c + 2) - at(r + 1, c + 2) * at(r + 2, c + 1);
  }
  const double determinant = m[0] * adjugate[0] + m[1] * adjugate[3] + m[2] * adjugate[6];
  for (double& value : adjugate) value /= determinant;
  return adjugate;
}

// Builds the map, move by move.
struct Mapper {
  Size size;
  Map map;

  void then(const Map& next, Size new_size) {
    map = product(next, map);
    size = new_size;
  }
  void shift(double x, double y, Size new_size) { then({1, 0, x, 0, 1, y, 0, 0, 1}, new_size); }

  void operator()(const moves::Crop& m) { shift(-m.rect.left, -m.rect.top, m.rect.size()); }
  void operator()(const moves::Pad& m) {
    shift(m.padding.left, m.padding.top, m.padding.around(size));
  }
  void operator()(const moves::Resize& m) {
    const double across = 1.0 * m.size.width / size.width;
    then({across, 0, 0, 0, 1.0 * m.size.height / size.height, 0, 0, 0, 1}, m.size);
  }
  void operator()(const moves::Flip& m) {
    then(m.vertical ? Map{1, 0, 0, 0, -1, 1.0 * size.height, 0, 0, 1}
                    : Map{-1, 0, 1.0 * size.width, 0, 1, 0, 0, 0, 1},
         size);
  }
  void operator()(const moves::Warp& m) {
    Map backwards{};
    *std::ranges::copy(m.matrix, backwards.begin()).out = 1;
    then(inverse(backwards), m.size);
  }
};

Mapper turned(Size stored, int orientation) {
  const Orientation turn(orientation);
  Mapper mapper{turn.shown(stored), turn.transposed() ? Map{0, 1, 0, 1, 0, 0, 0, 0, 1} : kIdentity};
  if (turn.rows_reversed()) mapper(moves::Flip{true});
  if (turn.columns_reversed()) mapper(moves::Flip{false});
  return mapper;
}

using Corner = std::array<double, 2>;
using Polygon = std::vector<Corner>;

Polygon corners_of(const std::array<double, 4>& box) {
  return {{box[0], box[1]}, {box[2], box[1]}, {box[2], box[3]}, {box[0], box[3]}};
}

Polygon mapped(Polygon polygon, const Map& m) {
  for (Corner& corner : polygon) {
    const auto [x, y] = corner;
    const double w = m[6] * x + m[7] * y + m[8];
    corner = {(m[0] * x + m[1] * y + m[2]) / w, (m[3] * x + m[4] * y + m[5]) / w};
  }
  return polygon;
}

double area_of(const Polygon& polygon) {
  double twice = 0;
  for (size_t i = 2; i < polygon.size(); ++i) {
    const auto [x, y] = polygon[0];
    twice += (polygon[i - 1][0] - x) * (polygon[i][1] - y) -
             (polygon[i][0] - x) * (polygon[i - 1][1] - y);
  }
  return std::abs(twice) / 2;
}

// Keeps the part of a convex polygon where `sign * (coordinate - limit)` is not positive.
Polygon cut(const Polygon& polygon, size_t axis, double sign, double limit) {
  Polygon kept;
  for (size_t i = 0; i < polygon.size(); ++i) {
    const Corner& a = polygon[i];
    const Corner& b = polygon[(i + 1) % polygon.size()];
    const double from = sign * (a[axis] - limit);
    const double to = sign * (b[axis] - limit);
    if (from <= 0) kept.push_back(a);
    if (from * to < 0) {
      const double t = from / (from - to);
      kept.push_back({std::lerp(a[0], b[0], t), std::lerp(a[1], b[1], t)});
    }
  }
  return kept;
}

// Applies one move to a box, and to the `outline` of what is left of its first contents.
void move_box(const Mapper& move, PlacedBox& placed, Polygon& outline) {
  const Polygon corners = mapped(corners_of(placed.box), move.map);
  outline = mapped(std::move(outline), move.map);
  const double before = area_of(outline);
  for (size_t axis = 0; axis < 2; ++axis) {
    const double side = axis == 0 ? move.size.width : move.size.height;
    const auto [low, high] =
        std::ranges::minmax(corners, {}, [&](const Corner& corner) { return corner[axis]; });
    placed.box[axis] = std::clamp(low[axis], 0.0, side);
    placed.box[axis + 2] = std::clamp(high[axis], 0.0, side);
    outline = cut(cut(outline, axis, -1, 0), axis, 1, side);
  }
  constexpr double kRoundingError = 1e-6;  // In square pixels.
  const double after = area_of(outline);
  placed.visible = after > kRoundingError ? placed.visible * after / before : 0;
}

std::string text_of(Size size) {
  return std::to_string(size.width) + "x" + std::to_string(size.height);
}

// Either side of the smaller may have been rounded, up or down.
bool have_one_ratio(Size a, Size b) {
  const int64_t apart = std::abs(int64_t{a.height} * b.width - int64_t{a.width} * b.height);
  const bool one_side_is_equal = (a.height == b.height) != (a.width == b.width);
  return !one_side_is_equal && apart < std::max({a.height, a.width, b.height, b.width});
}

}  // namespace

int padded_source(int i, int size, PadMode mode) {
  if (i >= 0 && i < size) return i;
  if (mode == PadMode::kConstant) return -1;
  if (mode == PadMode::kEdge || size == 1) return std::clamp(i, 0, size - 1);
  const int repeats_edge = mode == PadMode::kSymmetric ? 1 : 0;
  const int period = 2 * (size - 1 + repeats_edge);
  const int phase = (i % period + period) % period;
  return phase < size ? phase : period - phase - repeats_edge;
}

std::array<double, 9> Geometry::matrix() const {
  Mapper mapper = turned(stored, orientation);
  for (const Move& move : moves) std::visit(mapper, move);
  return mapper.map;
}

Size Geometry::upright_size() const { return Orientation(orientation).shown(stored); }

Size Geometry::drawn_size(bool upright) const {
  return Orientation(upright ? 1 : applied_orientation()).shown(upright_size());
}

PlacedBox Geometry::place(std::array<double, 4> box, bool upright) const {
  PlacedBox placed{box, 1};
  Polygon outline = corners_of(box);
  Mapper mapper = turned(drawn_size(upright), upright ? 1 : applied_orientation());
  move_box(mapper, placed, outline);
  if (placed.visible > 0) placed.visible = 1;  // What lies outside the stored image does not count.
  for (const Move& move : moves) {
    mapper.map = kIdentity;
    std::visit(mapper, move);
    move_box(mapper, placed, outline);
  }
  return placed;
}

int Geometry::orientation_for(Size follower, int own, std::optional<bool> upright) const {
  const int applied = applied_orientation();
  const auto fits = [&](int candidate) {
    return have_one_ratio(upright_size(), Orientation(candidate).shown(follower));
  };
  int chosen = own;
  if (upright.has_value()) {
    chosen = *upright ? 1 : applied;
  } else if (own == 1 && applied != 1 && fits(applied)) {
    if (fits(1)) {
      throw DataError("the image that it follows has EXIF orientation " + std::to_string(applied) +
                      ", and its size does not show which way it was drawn. Give its field "
                      "upright=True if it was drawn on the image as a viewer shows it, or "
                      "upright=False if it was drawn on the pixels as they are stored");
    }
    chosen = applied;
  }
  if (fits(chosen)) return chosen;

  std::string fix = "they must have the same ratio, or else its field needs follow=False";
  if (fits(Orientation(chosen).transposed() ? 1 : 5)) {
    if (upright.has_value() && Orientation(applied).transposed()) {
      fix = std::string("its size fits upright=") + (*upright ? "False" : "True");
    } else {
      fix =
          "store both the same way up, or give the image exif_orientation=True if it has an "
          "EXIF rotation";
    }
  }
  throw DataError("it is " + text_of(follower) + ", and the image that it follows is stored as " +
                  text_of(drawn_size(false)) + "; " + fix);
}

}  // namespace pyshard::image
