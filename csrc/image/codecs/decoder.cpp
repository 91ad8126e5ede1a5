#include "image/codecs/decoder.h"

#include <cstring>

#include "base/limits.h"
#include "image/codecs/codecs.h"

namespace pyshard::image {
namespace {

class PixelsDecoder final : public Decoder {
 public:
  PixelsDecoder(const Pixels& pixels, int orientation)
      : pixels_(pixels), orientation_(orientation >= 1 && orientation <= 8 ? orientation : 1) {}

  Size size() const override { return pixels_.size; }
  int orientation() const override { return orientation_; }

  Pixels decode(Rect region, int /*reduction*/, Buffer& buffer) override {
    const Pixels from = pixels_.crop(region);
    const Pixels to = Pixels::allocate(buffer, from.size, from.channels);
    for (int y = 0; y < to.size.height; ++y) std::memcpy(to.row(y), from.row(y), to.row_bytes());
    return to;
  }

 private:
  Pixels pixels_;
  int orientation_;
};

}  // namespace

std::unique_ptr<Decoder> open_image(std::string_view bytes,
                                    [[maybe_unused]] const DecodeOptions& options,
                                    [[maybe_unused]] std::string_view seek_table) {
  if (bytes.empty()) throw DataError("the image is empty");
#ifdef PYSHARD_JPEG
  if (bytes.starts_with("\xff\xd8\xff")) {
    auto fast = fast_jpeg_enabled() ? open_fast_jpeg(bytes, options, seek_table) : nullptr;
    return fast ? std::move(fast) : open_jpeg(bytes, options);
  }
#endif
#ifdef PYSHARD_PNG
  if (bytes.starts_with("\x89PNG\r\n\x1a\n")) return open_png(bytes, options);
#endif
#ifdef PYSHARD_WEBP
  if (bytes.size() >= 12 && bytes.starts_with("RIFF") && bytes.substr(8, 4) == "WEBP") {
    return open_webp(bytes, options);
  }
#endif
  return nullptr;
}

#ifndef PYSHARD_JPEG  // The fast path needs libjpeg behind it.
std::string make_seek_table(std::string_view /*bytes*/) { return {}; }
bool fast_jpeg_enabled() { return false; }
#endif

std::unique_ptr<Decoder> open_pixels(const Pixels& pixels, int orientation) {
  return std::make_unique<PixelsDecoder>(pixels, orientation);
}

void check_size(int64_t height, int64_t width, const DecodeOptions& options) {
  const auto refuse = [&](const std::string& why) {
    throw DataError("the image is " + std::to_string(width) + "x" + std::to_string(height) + why);
  };
  if (height < 1 || width < 1) refuse(", and has no pixels");
  if (height > limits::kImageSide || width > limits::kImageSide) {
    refuse(", over the limit of " + std::to_string(limits::kImageSide) + " pixels a side");
  }
  if (height * width > options.max_pixels) {
    refuse(", over the limit of max_pixels=" + std::to_string(options.max_pixels));
  }
}

std::map<std::string, std::string> codec_versions() {
  std::map<std::string, std::string> versions;
#ifdef PYSHARD_JPEG
  versions["jpeg"] = jpeg_version();
#endif
#ifdef PYSHARD_PNG
  versions["png"] = png_version();
#endif
#ifdef PYSHARD_WEBP
  versions["webp"] = webp_version();
#endif
  return versions;
}

}  // namespace pyshard::image
