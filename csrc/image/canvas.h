#pragma once

#include <array>
#include <span>
#include <vector>

#include "image/core/decoder.h"
#include "image/core/orientation.h"
#include "image/geometry.h"
#include "image/ops/resampler.h"

namespace pyshard::image {

// One thread's working memory, reused from image to image.
struct Scratch {
  using Images = std::array<Buffer, 2>;  // A step reads one and writes the other.

  Images images;
  Images branch_images;
  Resampler resampler;

  void trim();
};

// The image that a transform's steps act on. Crops, one resize and flips are only noted, so that
// just the pixels that they keep are decoded, and are written once. Asking for `pixels` does
// what has been noted so far. Members that decode throw DataError.
class Canvas {
 public:
  Canvas(Decoder& decoder, int orientation, const DecodeOptions& options, Scratch& scratch);

  Size size() const { return pending_.size(); }
  int channels() const { return channels_; }
  Geometry& geometry() { return geometry_; }

  // `rect` must lie inside the image.
  void crop(Rect rect);
  void resize(Size size, Interpolation interpolation, ResizeRule rule);
  // Rounding keeps a resize from being moved ahead of another resize, or of a flip.
  bool defers_resize() const { return !resized_ && !pending_.flip && !pending_.turn_over; }
  void flip();       // Left to right.
  void turn_over();  // Top to bottom.
  // The geometry does not record a transposition, so no other image may follow this one.
  void orient(Orientation orientation);
  // Overwrites a part of the output. Only more erasing may follow.
  void erase(const Erasure& erasure) { erasures_.push_back(erasure); }

  // The image as it is now. It may be changed in place.
  Pixels pixels();
  // Gives the canvas a new, uninitialised image. The result of `pixels` stays valid meanwhile.
  Pixels replace(Size size, int channels);
  // After `pixels`: working memory of the same shape, until the canvas is next used.
  Pixels spare() { return Pixels::allocate((*images_)[current_ ^ 1], size(), channels_); }

  void write(const Format& format, void* destination);

  // Copies that go their own ways. They share their working memory, so each must be finished
  // before the next needs pixels, and none may need any before `decode_for` them all.
  std::vector<Canvas> branch(size_t count);
  void decode_for(std::span<Canvas> branches);

 private:
  Buffer& next_buffer() { return (*images_)[current_ ^= 1]; }
  void adopt(const Pixels& pixels);
  int possible_reduction() const;
  void reduce(int reduction);
  Pixels decode(Rect part);
  Pixels fetch(Rect part);
  Rect prepare_resampler();
  bool gives_rows() const;
  bool resample_while_decoding(Rect part, const Output& output);

  Decoder* decoder_;  // Null once the image is in `pixels_`.
  const DecodeOptions* options_;
  Scratch* scratch_;
  Scratch::Images* images_;
  Orientation orientation_;
  Geometry geometry_;
  int channels_;
  int current_ = 0;
  int reduction_ = 1;
  Pixels pixels_;
  bool borrowed_ = false;  // Other branches read `pixels_` too.
  Size source_size_;       // Of the decoder's image, upright.
  Rect region_;            // The part of that, or of `pixels_`, to which `pending_` applies.
  Resampling pending_;
  bool resized_ = false;
  std::vector<Erasure> erasures_;
};

// Throws DataError if a transform would make an image too large to hold.
void check_transformed_size(Size size);

}  // namespace pyshard::image
