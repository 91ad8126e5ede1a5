#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "image/colour.h"
#include "image/pixels.h"

namespace pyshard::image {

struct DecodeOptions {
  int channels = 3;
  bool exif_orientation = false;
  std::optional<Colour> background;
  double reducing_gap = 0;  // 0 never reduces.
  int64_t max_pixels = INT64_MAX;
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
  // Decodes `region` of the reduced image into `buffer`, as RGB or grey. Throws DataError.
  virtual Pixels decode(Rect region, int reduction, Buffer& buffer) = 0;
  // Whether it was given a seek table that fits the image.
  virtual bool has_seek_table() const { return false; }
};

// Tells the format by content. Null where the image is for Pillow. Throws DataError.
std::unique_ptr<Decoder> open_image(std::string_view bytes, const DecodeOptions& options,
                                    std::string_view seek_table = {});
// For pixels that Pillow decoded. They are borrowed, and need not lie in a Buffer.
std::unique_ptr<Decoder> open_pixels(const Pixels& pixels, int orientation);

// What lets `open_image` go straight to a crop. Empty for bytes that can't have one.
std::string make_seek_table(std::string_view bytes);
// False if PYSHARD_FAST_JPEG=0, or the CPU has no SIMD kernels. Throws std::invalid_argument.
bool fast_jpeg_enabled();

// Throws DataError, naming the limit, if an image is too large to decode.
void check_size(int64_t height, int64_t width, const DecodeOptions& options);

// The codecs in this build, with their libraries' versions.
std::map<std::string, std::string> codec_versions();

}  // namespace pyshard::image
