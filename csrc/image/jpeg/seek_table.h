// One image's seek table: points at equal distances along each row of MCUs.
// docs/reference/formats.md has the format.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "image/jpeg/points.h"

namespace pyshard::image::jpeg {

class SeekTable {
 public:
  static constexpr int64_t kPercentOfJpeg = 3;  // The most that one takes.

  // Nothing unless `table` is whole, and was made for exactly the bytes of `jpeg`. It is borrowed.
  static std::optional<SeekTable> open(std::string_view table, std::string_view jpeg,
                                       const Frame& frame);

  int spacing() const { return spacing_; }  // In MCUs.
  // `column` is a multiple of the spacing. A forged table can hold any position.
  Point at(int row, int column) const;

  // The points that a table for this image has room for, yet to be located. There may be none.
  static Points plan(std::string_view jpeg, const Frame& frame);
  // Empty if a point doesn't fit the format.
  static std::string encode(const Points& points, std::string_view jpeg, const Frame& frame);

 private:
  SeekTable(const char* points, int spacing, int per_row)
      : points_(points), spacing_(spacing), per_row_(per_row) {}

  const char* points_;
  int spacing_;
  int per_row_;
};

}  // namespace pyshard::image::jpeg
