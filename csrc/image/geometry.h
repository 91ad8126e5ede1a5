// What a transform did to the places of an image's pixels, so that others can follow it.
#pragma once

#include <array>
#include <optional>
#include <variant>
#include <vector>

#include "image/core/colour.h"
#include "image/ops/warp.h"

namespace pyshard::image {

enum class PadMode : uint8_t { kConstant, kEdge, kReflect, kSymmetric };

struct Padding {
  int left = 0;
  int top = 0;
  int right = 0;
  int bottom = 0;

  Size around(Size size) const { return {top + size.height + bottom, left + size.width + right}; }
  bool operator==(const Padding&) const = default;
};

// The pixel that padding shows at `i`, which may lie outside [0, size); -1 for the fill.
int padded_source(int i, int size, PadMode mode);

namespace moves {

struct Crop {
  Rect rect;
};

struct Resize {
  Size size;
  Interpolation interpolation;
  ResizeRule rule;
};

struct Flip {
  bool vertical;
};

struct Pad {
  Padding padding;
  Colour fill;
  PadMode mode;
};

struct Warp {
  Matrix matrix;
  Size size;
  Style style;
};

}  // namespace moves

using Move = std::variant<moves::Crop, moves::Resize, moves::Flip, moves::Pad, moves::Warp>;

// A bounding box after the moves.
struct PlacedBox {
  std::array<double, 4> box;  // Left, top, right and bottom.
  double visible;             // The share of what it enclosed that is still in the image.
};

struct Geometry {
  // The seven integers of the Geometry field.
  Size stored;
  Rect crop;
  bool flipped = false;

  int orientation = 1;
  std::vector<Move> moves = {};  // After the EXIF turn.
  Size size = {};                // At the end.
  // An EXIF orientation that was applied before `stored` was measured, as Pillow does to a TIFF.
  int decoder_orientation = 1;

  // From stored to final coordinates (x, y, 1), by rows. A pixel's centre is at +0.5.
  std::array<double, 9> matrix() const;
  // The size after the EXIF rotation, and before the moves.
  Size upright_size() const;
  // The EXIF orientation that aligns a follower with the upright image. `own` is the follower's own
  // orientation, and `upright` says whether it was drawn after the rotation. Throws DataError if
  // the aspect ratios differ, or if the follower could have been drawn either way.
  int orientation_for(Size follower, int own, std::optional<bool> upright) const;
  // The EXIF orientation that was applied, by the decoder or after it.
  int applied_orientation() const { return orientation != 1 ? orientation : decoder_orientation; }
  // The size of the image after the EXIF rotation if `upright`, and otherwise as its file has it.
  Size drawn_size(bool upright) const;
  // Follows a box that was drawn on an image of that size. As in torchvision, each move gives the
  // box around the moved corners, clipped to the image.
  PlacedBox place(std::array<double, 4> box, bool upright) const;
};

}  // namespace pyshard::image
