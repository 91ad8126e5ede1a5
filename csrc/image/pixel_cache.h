// Keeps an image as it is after the leading steps of its transform, which draw nothing.
#pragma once

#include <memory>
#include <optional>

#include "image/core/decoder.h"
#include "image/geometry.h"
#include "io/sample_cache.h"

namespace pyshard::image {

// The place of one image in a cache.
class PixelEntry {
 public:
  struct Stored {
    // It checks each row that it reads, and throws DataError at a damaged one.
    std::unique_ptr<Decoder> decoder;
    int channels;
    Geometry geometry;
  };

  // `key` stands for the image's bytes, and `steps` is the number of those leading steps.
  PixelEntry(const io::SampleCache& cache, uint64_t key, size_t steps)
      : cache_(cache), key_(key), steps_(steps) {}

  size_t steps() const { return steps_; }
  bool was_found() const { return was_found_; }

  // An image that follows another may be turned in several ways, which `orientation` tells apart.
  std::optional<Stored> find(int orientation);
  bool has_room(Size size, int channels) const;
  void store(const Pixels& pixels, const Geometry& geometry) const;

 private:
  const io::SampleCache& cache_;
  uint64_t key_;
  size_t steps_;
  bool was_found_ = false;
};

}  // namespace pyshard::image
