// Masks: values that are never blended, and that follow an image by nearest neighbour.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "image/pipeline.h"

namespace pyshard::image {

// Values of 1, 2, 4 or 8 bytes.
struct Plane {
  const uint8_t* data;
  Size size;
  ptrdiff_t stride;
  size_t item_bytes;
};

// It picks the values that torchvision v2 picks for a mask. Immutable.
class MaskPipeline {
 public:
  // `fill` is one value of the output's type, and `levels` has one for each stored byte from 0 on,
  // as far as that type holds them. `size` is that of every result, if that is known.
  // `upright` is as in DecodeOptions.
  MaskPipeline(std::string fill, std::string levels, std::optional<Size> size, int64_t max_pixels,
               std::optional<bool> upright = std::nullopt);

  // Throws std::invalid_argument unless all results have one size.
  size_t slot_bytes() const;
  void check_size(int64_t height, int64_t width) const;

  // Both write to `slot` if that is not null, and throw DataError. `leader` may be null.
  // This gives nothing unless it is a PNG of one value a pixel, in at most 8 bits, that all fit.
  std::optional<Transformed> run(std::string_view bytes, const Geometry* leader,
                                 uint8_t* slot) const;
  // For values that have the output's type already.
  Transformed run(const Plane& plane, const Geometry* leader, uint8_t* slot) const;

 private:
  Transformed follow(const Plane& plane, const char* levels, const Geometry* leader,
                     uint8_t* slot) const;

  std::string fill_;
  std::string levels_;
  std::optional<Size> size_;
  DecodeOptions options_;
};

}  // namespace pyshard::image
