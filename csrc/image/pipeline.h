#pragma once

#include <vector>

#include "image/canvas.h"
#include "image/steps/steps.h"

namespace pyshard::image {

struct Transformed {
  Geometry geometry;
  Size size;
  Buffer values;  // Empty if they were written to a slot.
};

// Everything that happens natively to one image field. Immutable.
class Pipeline {
 public:
  // `stream` keeps the draws of a sample's image fields apart.
  Pipeline(const DecodeOptions& options, std::vector<StepPtr> steps, const Format& format,
           uint64_t stream);

  const DecodeOptions& options() const { return options_; }
  const Format& format() const { return format_; }
  const Shape& shape() const { return shape_; }
  size_t bytes_for(Size size) const {
    return size.area() * shape_.channels * bytes_of(format_.dtype);
  }

  // `slot` is null or, if the shape has a size, has room for it. Throws DataError.
  Transformed run(Decoder& decoder, uint64_t seed, void* slot) const;

 private:
  DecodeOptions options_;
  std::vector<StepPtr> steps_;
  Format format_;
  uint64_t stream_;
  Shape shape_;
};

}  // namespace pyshard::image
