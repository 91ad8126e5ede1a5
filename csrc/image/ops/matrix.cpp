#include "image/ops/matrix.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

namespace pyshard::image {
namespace {

double radians(double degrees) { return degrees * (std::numbers::pi / 180); }

// Makes a linear map take `from` to `to`.
Matrix anchored(Matrix m, Point from, Point to) {
  const auto [x, y] = mapped(m, -from[0], -from[1]);
  m[2] = x + to[0];
  m[5] = y + to[1];
  return m;
}

}  // namespace

Matrix rotation(double degrees, Point centre) {
  degrees = std::fmod(degrees, 360);
  const double angle = -radians(degrees < 0 ? degrees + 360 : degrees);
  // Rounded, so that a quarter turn is exact.
  const double cos = std::nearbyint(std::cos(angle) * 1e15) / 1e15;
  const double sin = std::nearbyint(std::sin(angle) * 1e15) / 1e15;
  return anchored({cos, sin, 0, -sin, cos, 0}, centre, centre);
}

Size expanded(const Matrix& rotation, Size size, Arithmetic arithmetic) {
  const auto side = [&](size_t axis) {
    const auto at = [&](double x, double y) {
      const double place = mapped(rotation, x, y)[axis];
      return arithmetic == Arithmetic::kPillow ? place : std::trunc(place * 1e4) / 1e4;
    };
    const auto [least, most] =
        std::minmax({at(0, 0), at(size.width, 0), at(0, size.height), at(size.width, size.height)});
    return static_cast<int>(std::clamp(std::ceil(most) - std::floor(least), 1.0, 0x1p30));
  };
  return {side(1), side(0)};
}

Matrix recentred(Matrix matrix, Size from, Size to) {
  const auto [x, y] =
      mapped(matrix, (from.width - to.width) / 2.0, (from.height - to.height) / 2.0);
  matrix[2] = x;
  matrix[5] = y;
  return matrix;
}

Matrix affinity(Point centre, double degrees, Point shift, double scale, Point shear) {
  const double turn = radians(degrees);
  const double lean_x = std::tan(radians(shear[0]));
  const double lean_y = radians(shear[1]);
  const double cos = std::cos(turn - lean_y);
  const double sin = std::sin(turn - lean_y);
  const double stretch = std::cos(lean_y);
  // The inverse of the shear and turn, whose determinant is 1.
  Matrix m{std::cos(turn) - sin * lean_x / stretch,
           cos * lean_x / stretch + std::sin(turn),
           0,
           -sin / stretch,
           cos / stretch,
           0};
  for (double& entry : m) entry /= scale;
  return anchored(m, {centre[0] + shift[0], centre[1] + shift[1]}, centre);
}

std::optional<Matrix> homography(const Corners& from, const Corners& to) {
  // Two equations for each corner, solved by Gauss and Jordan's method.
  std::array<std::array<double, 9>, 8> rows;
  for (size_t i = 0; i < 4; ++i) {
    const auto [x, y] = to[i];
    const auto [u, v] = from[i];
    rows[2 * i] = {x, y, 1, 0, 0, 0, -u * x, -u * y, u};
    rows[2 * i + 1] = {0, 0, 0, x, y, 1, -v * x, -v * y, v};
  }
  for (int k = 0; k < 8; ++k) {
    const auto size = [k](const auto& row) { return std::abs(row[k]); };
    std::swap(rows[k], *std::ranges::max_element(rows.begin() + k, rows.end(), {}, size));
    if (size(rows[k]) < 1e-9) return std::nullopt;
    for (int i = 0; i < 8; ++i) {
      const double share = rows[i][k] / rows[k][k];
      for (int j = k; i != k && j < 9; ++j) rows[i][j] -= share * rows[k][j];
    }
  }
  Matrix m;
  for (size_t k = 0; k < 8; ++k) m[k] = static_cast<float>(rows[k][8] / rows[k][k]);
  return m;
}

}  // namespace pyshard::image
