#pragma once

#include <span>
#include <vector>

#include "image/canvas.h"
#include "image/pixel_cache.h"
#include "image/steps/steps.h"

namespace pyshard::image {

// One output of a pipeline. A transform without Views has one.
struct View {
  Steps steps;
  Format format;
};

struct Transformed {
  Geometry geometry;
  Buffer values;
  size_t bytes = 0;  // Of `values`. None if they were written to a slot.
};

// Throws DataError unless a result has the size of its batch, if that has one.
void check_expected_size(Size size, std::optional<Size> expected);

// Everything that happens natively to one image field. Immutable.
class Pipeline {
 public:
  // The `shared` steps come before those of each view. `stream` keeps the draws of a sample's
  // image fields apart.
  Pipeline(const DecodeOptions& options, Steps shared, std::vector<View> views, uint64_t stream);

  // The same, for images that follow one whose results have that size.
  Pipeline starting_from(Size size) const;
  // The same with further steps at the start, for one image that has `size` when it is decoded.
  Pipeline preceded_by(Steps steps, const DecodeOptions& options, Size size) const;
  // The same, with one view, for the images of one bucket. Any that gives another size is bad.
  Pipeline giving(Size size) const;

  const DecodeOptions& options() const { return options_; }
  // By view.
  const std::vector<Shape>& shapes() const { return shapes_; }
  // The same, where the size of the input is known.
  std::vector<Shape> shapes_from(std::optional<Size> size) const;
  size_t bytes_for(size_t view, Size size) const {
    return size.area() * shapes_[view].channels * bytes_of(views_[view].format.dtype);
  }
  // Throws std::invalid_argument unless all images of that view have one size.
  size_t slot_bytes(size_t view) const;

  // `slots` is empty, or has room for each view's values. The moves of a `leader` come before all
  // steps. With an `entry`, it starts from the cached image, or stores that. Throws DataError.
  std::vector<Transformed> run(Decoder& decoder, uint64_t seed, std::span<uint8_t* const> slots,
                               const Geometry* leader = nullptr, PixelEntry* entry = nullptr) const;

 private:
  std::vector<Transformed> finish(Canvas& trunk, uint64_t seed,
                                  std::span<uint8_t* const> slots) const;

  DecodeOptions options_;
  Steps shared_;
  std::vector<View> views_;
  uint64_t stream_;
  std::vector<Shape> shapes_;
};

}  // namespace pyshard::image
