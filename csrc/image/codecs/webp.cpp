// Still WebP through libwebp.
#include <webp/decode.h>

#include "image/codecs/codecs.h"
#include "image/codecs/headers.h"

namespace pyshard::image {
namespace {

void check(VP8StatusCode status) {
  if (status == VP8_STATUS_OK) return;
  if (status == VP8_STATUS_OUT_OF_MEMORY) throw std::bad_alloc();
  throw DataError(status == VP8_STATUS_NOT_ENOUGH_DATA
                      ? "bad WebP: its data ends before the image does"
                      : "bad WebP: its data is corrupt");
}

class WebpDecoder final : public Decoder {
 public:
  WebpDecoder(std::string_view bytes, const WebPDecoderConfig& config, const DecodeOptions& options)
      : bytes_(bytes), config_(config), options_(options) {}

  Size size() const override { return {config_.input.height, config_.input.width}; }

  Pixels decode(Rect region, int /*reduction*/, Buffer& buffer) override {
    const auto& background = options_.background;
    const bool blend = background && config_.input.has_alpha != 0;
    const Rect part = options_.fast ? with_margin(region, blend) : Rect::all_of(size());
    WebPDecoderOptions& crop = config_.options;
    crop.use_cropping = 1;
    crop.crop_top = part.top;
    crop.crop_left = part.left;
    crop.crop_height = part.height;
    crop.crop_width = part.width;
    const Pixels all = Pixels::allocate(buffer, part.size(), blend ? 4 : 3);
    config_.output.colorspace = blend ? MODE_RGBA : MODE_RGB;
    config_.output.is_external_memory = 1;
    config_.output.u.RGBA = {all.data, static_cast<int>(all.stride),
                             all.row_bytes() * all.size.height};
    check(WebPDecode(unsigned_data(bytes_), bytes_.size(), &config_));
    const Pixels pixels =
        all.crop({region.top - part.top, region.left - part.left, region.height, region.width});
    return blend ? blend_onto(pixels, *background) : pixels;
  }

 private:
  // Chroma is interpolated from its neighbours, and libwebp takes a crop's edge for the image's.
  // A crop starts at even coordinates, as a chroma sample does.
  // libwebp stops at the crop's last row. It notices a truncated file from the RIFF size.
  Rect with_margin(Rect region, bool with_alpha) const {
    // libwebp gives wrong alpha below a cropped top, if that was stored with the horizontal filter.
    const int top = with_alpha ? 0 : std::max(region.top - 1, 0) & ~1;
    const int left = std::max(region.left - 1, 0) & ~1;
    const int bottom = std::min(region.bottom() + 1, size().height);
    const int right = std::min(region.right() + 1, size().width);
    return {top, left, bottom - top, right - left};
  }

  std::string_view bytes_;
  WebPDecoderConfig config_;
  const DecodeOptions& options_;
};

}  // namespace

std::unique_ptr<Decoder> open_webp(std::string_view bytes, const DecodeOptions& options) {
  WebPDecoderConfig config;
  if (WebPInitDecoderConfig(&config) == 0) return nullptr;
  check(WebPGetFeatures(unsigned_data(bytes), bytes.size(), &config.input));
  check_size(config.input.height, config.input.width, options);
  if (config.input.has_animation != 0 ||
      (options.exif_orientation && webp_may_have_orientation(bytes))) {
    return nullptr;
  }
  return std::make_unique<WebpDecoder>(bytes, config, options);
}

std::string webp_version() {
  const int version = WebPGetDecoderVersion();
  return "libwebp " + std::to_string(version >> 16) + "." + std::to_string(version >> 8 & 0xff) +
         "." + std::to_string(version & 0xff);
}

}  // namespace pyshard::image
