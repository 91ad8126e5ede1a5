#include "image/core/decoder.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "base/error.h"
#include "base/limits.h"
#include "image/kernels/layout.h"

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
    const Pixels to = Pixels::allocate(buffer, from.size, std::min(from.channels, 3));
    for (int y = 0; y < to.size.height; ++y) {
      if (from.channels == to.channels) {
        std::memcpy(to.row(y), from.row(y), to.row_bytes());
      } else {
        drop_padding(from.row(y), to.size.width, to.row(y));
      }
    }
    return to;
  }

 private:
  Pixels pixels_;
  int orientation_;
};

}  // namespace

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

}  // namespace pyshard::image
