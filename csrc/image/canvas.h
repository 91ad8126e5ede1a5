#pragma once

#include <array>

#include "image/codecs/decoder.h"
#include "image/orientation.h"
#include "image/resampler.h"

namespace pyshard::image {

// What the Geometry field reports.
struct Geometry {
  Size stored;
  Rect crop;
  bool flipped = false;
};

// One thread's working memory, reused from image to image.
struct Scratch {
  std::array<Buffer, 2> images;
  Resampler resampler;

  void trim();
};

// The image that a transform's steps act on. Crops, one resize and flips are only noted, so that
// just the pixels that they keep are decoded, and are written once. Asking for `pixels` does
// what has been noted so far. Members that decode throw DataError.
class Canvas {
 public:
  Canvas(Decoder& decoder, const DecodeOptions& options, Scratch& scratch);

  Size size() const { return pending_.size(); }
  int channels() const { return channels_; }
  Geometry& geometry() { return geometry_; }

  // `rect` must lie inside the image.
  void crop(Rect rect);
  void resize(Size size, Interpolation interpolation, PassOrder pass_order);
  void flip();

  // The image as it is now. It may be changed in place.
  Pixels pixels();
  // Gives the canvas a new, uninitialised image. The result of `pixels` stays valid meanwhile.
  Pixels replace(Size size, int channels);

  void write(const Format& format, void* destination);

 private:
  Buffer& next_buffer() { return scratch_.images[current_ ^= 1]; }
  void adopt(const Pixels& pixels);
  void reduce();
  Pixels fetch(Rect part);

  Decoder* decoder_;  // Null once the image is in `pixels_`.
  const DecodeOptions& options_;
  Scratch& scratch_;
  Orientation orientation_;
  Geometry geometry_;
  int channels_;
  int current_ = 0;
  int reduction_ = 1;
  Pixels pixels_;
  Size source_size_;  // Of the decoder's image, upright, or of `pixels_`.
  Rect region_;       // The part of the source to which `pending_` applies.
  Resampling pending_;
  bool resized_ = false;
};

// Throws DataError if a transform would make an image too large to hold.
void check_transformed_size(Size size);

}  // namespace pyshard::image
