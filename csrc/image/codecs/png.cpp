// PNG through libpng. As in Pillow, gamma and profiles are ignored. See Note [Error jumps].
#include <png.h>

#include <cstring>

#include "base/at_exit.h"
#include "image/codecs/codecs.h"
#include "image/codecs/headers.h"
#include "image/codecs/png_chunks.h"
#include "image/codecs/png_rows.h"
#include "image/kernels/layout.h"

namespace pyshard::image {
namespace {

class PngDecoder final : public Decoder {
 public:
  PngDecoder(std::string_view bytes, const DecodeOptions& options)
      : rest_(bytes), options_(options) {}
  ~PngDecoder() override { png_destroy_read_struct(&png_, &info_, nullptr); }
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;

  void read_header() {
    jump_.guard([&] {
      png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error, on_warning);
      info_ = png_create_info_struct(png_);
      if (info_ == nullptr) jump_.fail("libpng could not start");
      png_set_read_fn(png_, this, on_read);
      png_set_user_limits(png_, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
      // As in Pillow, a match may reach further back than the stream's header says.
      png_set_option(png_, PNG_MAXIMUM_INFLATE_WINDOW, PNG_OPTION_ON);
      // Skips every chunk that does not bear on the pixels, so none of them is inflated.
      png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
      png_read_info(png_, info_);
    });
    check_size(size().height, size().width, options_);
  }

  Size size() const override {
    return {static_cast<int>(png_get_image_height(png_, info_)),
            static_cast<int>(png_get_image_width(png_, info_))};
  }

  bool has_one_byte_a_pixel() const {
    return png_get_channels(png_, info_) == 1 && png_get_bit_depth(png_, info_) <= 8;
  }

  Pixels decode(Rect region, int /*reduction*/, Buffer& buffer) override {
    const int type = png_get_color_type(png_, info_);
    const auto& background = options_.background;
    const bool blend = background && ((type & PNG_COLOR_MASK_ALPHA) != 0 ||
                                      png_get_valid(png_, info_, PNG_INFO_tRNS) != 0);
    constexpr size_t kChunkHeader = 8;  // libpng has read the first IDAT's.
    const std::string_view chunks(rest_.data() - kChunkHeader, rest_.size() + kChunkHeader);
    const bool intact = png_chunks_are_intact(chunks);
    if (intact && options_.fast) {
      if (const auto pixels = decode_quickly(chunks, region, blend, buffer)) {
        return blend ? blend_onto(*pixels, *background) : *pixels;
      }
    }
    int passes = 0;
    jump_.guard([&] {
      options_.stored_values ? png_set_packing(png_) : png_set_expand(png_);
      png_set_strip_16(png_);
      if (!blend) png_set_strip_alpha(png_);
      if (blend || options_.channels == 3) png_set_gray_to_rgb(png_);
      passes = png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
    });
    // Rows outside the region go into a spare row.
    const Pixels rows =
        Pixels::allocate(buffer, {region.height + 1, size().width}, png_get_channels(png_, info_));
    jump_.guard([&] {
      for (int pass = 0; pass < passes; ++pass) {
        // Unless the chunks are intact, libpng reads every row, so that it finds the damage.
        const int end = intact && pass == passes - 1 ? region.bottom() : size().height;
        for (int y = 0; y < end; ++y) {
          const bool wanted = y >= region.top && y < region.bottom();
          png_read_row(png_, rows.row(wanted ? y - region.top : region.height), nullptr);
        }
      }
    });
    const Pixels pixels = rows.crop({0, region.left, region.height, region.width});
    return blend ? blend_onto(pixels, *background) : pixels;
  }

 private:
  // Gives what libpng would, with the settings in `decode`. Nothing for the rarer kinds of PNG.
  std::optional<Pixels> decode_quickly(std::string_view chunks, Rect region, bool blend,
                                       Buffer& buffer) {
    const int type = png_get_color_type(png_, info_);
    const int depth = png_get_bit_depth(png_, info_);
    const bool has_colour_key =
        blend && (type == PNG_COLOR_TYPE_RGB || type == PNG_COLOR_TYPE_GRAY);
    if (depth > 8 || has_colour_key || png_get_interlace_type(png_, info_) != PNG_INTERLACE_NONE) {
      return std::nullopt;
    }
    const bool has_colour = (type & PNG_COLOR_MASK_COLOR) != 0 && !options_.stored_values;
    const int channels = blend ? 4 : (has_colour || options_.channels == 3 ? 3 : 1);
    const int stored = png_get_channels(png_, info_);
    const bool as_stored = (type != PNG_COLOR_TYPE_PALETTE || options_.stored_values) &&
                           depth == 8 && stored == channels;

    thread_local Buffer spare;
    const AtExit trimming([] { spare.trim(); });
    const auto rows =
        read_png_rows(chunks, size(), depth * stored, region, as_stored ? buffer : spare);
    if (!rows) return std::nullopt;
    if (as_stored) return rows->crop(region);

    const Pixels out = Pixels::allocate(buffer, region.size(), channels);
    const Palette palette = stored > 2 ? Palette() : read_palette();
    const int step = depth * stored;
    for (int y = 0; y < region.height; ++y) {
      const uint8_t* in = rows->row(region.top + y);
      uint8_t* to = out.row(y);
      if (stored == 4) {
        drop_padding(in + ptrdiff_t{4} * region.left, region.width, to);
        continue;
      }
      for (int bit = region.left * step; bit < region.right() * step; bit += step, to += channels) {
        const int index = in[bit / 8] >> (8 - depth - bit % 8) & ((1 << depth) - 1);
        std::memcpy(to, &palette[index], sizeof palette[index]);
        if (stored == 2) to[3] = in[bit / 8 + 1];
      }
    }
    return out;
  }

  // RGBA for each index, or for each level of grey.
  using Palette = std::array<std::array<uint8_t, 4>, 256>;

  Palette read_palette() const {
    Palette palette;
    if (png_get_color_type(png_, info_) != PNG_COLOR_TYPE_PALETTE || options_.stored_values) {
      const int scale =
          options_.stored_values ? 1 : 255 / ((1 << png_get_bit_depth(png_, info_)) - 1);
      for (int i = 0; i < 256; ++i) palette[i].fill(static_cast<uint8_t>(i * scale));
      return palette;
    }
    png_colorp colours = nullptr;
    png_bytep alphas = nullptr;
    int colour_count = 0;
    int alpha_count = 0;
    png_get_PLTE(png_, info_, &colours, &colour_count);
    png_get_tRNS(png_, info_, &alphas, &alpha_count, nullptr);
    for (int i = 0; i < 256; ++i) {
      const png_color colour = i < colour_count ? colours[i] : png_color{};
      palette[i] = {colour.red, colour.green, colour.blue,
                    i < alpha_count ? alphas[i] : uint8_t{255}};
    }
    return palette;
  }

  [[noreturn]] static void on_error(png_structp png, const char* message) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->jump_.fail(message);
  }

  static void on_warning(png_structp /*png*/, const char* /*message*/) {}

  static void on_read(png_structp png, png_bytep out, size_t size) {
    auto& decoder = *static_cast<PngDecoder*>(png_get_io_ptr(png));
    if (size > decoder.rest_.size()) decoder.jump_.fail("its data ends before the image does");
    std::memcpy(out, decoder.rest_.data(), size);
    decoder.rest_.remove_prefix(size);
  }

  std::string_view rest_;
  const DecodeOptions& options_;
  ErrorJump jump_{"PNG"};
  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
};

}  // namespace

std::unique_ptr<Decoder> open_png(std::string_view bytes, const DecodeOptions& options) {
  if (options.exif_orientation && png_may_have_orientation(bytes)) return nullptr;
  if (options.all_frames && png_is_animated(bytes)) return nullptr;
  auto decoder = std::make_unique<PngDecoder>(bytes, options);
  decoder->read_header();
  if (options.stored_values && !decoder->has_one_byte_a_pixel()) return nullptr;
  return decoder;
}

std::string png_version() { return std::string("libpng ") + png_get_libpng_ver(nullptr); }

}  // namespace pyshard::image
