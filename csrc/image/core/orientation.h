#pragma once

#include "image/core/pixels.h"

namespace pyshard::image {

// Maps between an image as it is stored and as its EXIF orientation says to show it.
class Orientation {
 public:
  explicit Orientation(int exif)
      : transposed_(exif >= 5),
        rows_reversed_(exif == 3 || exif == 4 || exif == 7 || exif == 8),
        columns_reversed_(exif == 2 || exif == 3 || exif == 6 || exif == 7) {}

  bool upright() const { return !transposed_ && !rows_reversed_ && !columns_reversed_; }
  bool transposed() const { return transposed_; }
  // Of the shown image.
  bool rows_reversed() const { return rows_reversed_; }
  bool columns_reversed() const { return columns_reversed_; }

  Size shown(Size stored) const { return transposed_ ? Size{stored.width, stored.height} : stored; }
  // Where a part of the shown image, which has `size`, is stored.
  Rect stored(Rect part, Size size) const;
  Pixels show(const Pixels& stored, Buffer& buffer) const;

 private:
  bool transposed_;
  bool rows_reversed_;
  bool columns_reversed_;
};

}  // namespace pyshard::image
