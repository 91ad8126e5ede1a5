#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "image/core/colour.h"
#include "image/core/pixels.h"
#include "image/kernels/row_sink.h"

namespace pyshard::image {

struct DecodeOptions {
  int channels = 3;
  bool exif_orientation = false;
  std::optional<Colour> background;
  double reducing_gap = 0;  // 0 never reduces.
  int64_t max_pixels = INT64_MAX;
  // For a PNG of one channel and at most 8 bits: its indices or levels, as they are stored.
  bool stored_values = false;
  bool fast = true;  // Tests turn the short cuts off, to compare them with the library alone.
  // For an image that follows another: whether it was drawn after that one's EXIF rotation.
  std::optional<bool> upright = std::nullopt;
  bool all_frames = false;   // Leaves animations to Python, which decodes every frame.
  bool keeps_bytes = false;  // Python gets the encoded image too, to read its metadata.
};

// One encoded image, whose header has been read. It borrows the bytes, and decodes once.
class Decoder {
 public:
  virtual ~Decoder() = default;

  virtual Size size() const = 0;
  // The EXIF orientation, from 1 to 8. It is only looked for if the options ask.
  virtual int orientation() const { return 1; }
  // The largest of 1, 2, 4 and 8 by which `decode` can divide the size, rounding up.
  virtual int max_reduction() const { return 1; }
  // Whether it is worth trying `decode_rows`.
  virtual bool gives_rows() const { return false; }
  // As `decode`, but gives each row to `sink` as RGB. If it returns false, perhaps after some rows,
  // `decode` has to do it.
  virtual bool decode_rows(Rect /*region*/, int /*reduction*/, RowSink& /*sink*/) { return false; }
  // Decodes `region` of the reduced image into `buffer`, as RGB or grey. Throws DataError.
  virtual Pixels decode(Rect region, int reduction, Buffer& buffer) = 0;
  // Whether it was given a seek table that fits the image.
  virtual bool has_seek_table() const { return false; }
  // Makes `decode` also write the image's seek table to `out`, if the image can have one.
  virtual void make_seek_table(std::string& /*out*/) {}
};

// For pixels from Python. They are borrowed, and need not lie in a Buffer. A fourth channel is
// padding.
std::unique_ptr<Decoder> open_pixels(const Pixels& pixels, int orientation);

// Throws DataError, naming the limit, if an image is too large to decode.
void check_size(int64_t height, int64_t width, const DecodeOptions& options);

}  // namespace pyshard::image
