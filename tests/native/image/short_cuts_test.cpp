// The short cuts for PNG and WebP must give what their libraries give for the whole image.
#include <png.h>

#include <cstring>

#include "base/hash.h"
#include "image/codecs/registry.h"
#include "support.h"

namespace pyshard::image {
namespace {

void check_crops(std::string_view bytes, int crops, Random& random) {
  DecodeOptions options{.channels = 1 + 2 * random.below(2), .background = {}};
  if (random.below(2) == 0) options.background = Colour{10, 200, 90};
  DecodeOptions plain = options;
  plain.fast = false;
  std::array<Buffer, 2> buffers;
  const auto reference = open_image(bytes, plain);
  const Size size = reference->size();
  const Pixels whole = reference->decode(Rect::all_of(size), 1, buffers[0]);
  for (int i = 0; i < crops; ++i) {
    Rect rect{random.below(size.height), random.below(size.width)};
    rect.height = 1 + random.below(size.height - rect.top);
    rect.width = 1 + random.below(size.width - rect.left);
    const Pixels part = open_image(bytes, options)->decode(rect, 1, buffers[1]);
    REQUIRE(part.channels == whole.channels);
    for (int y = 0; y < rect.height; ++y) {
      REQUIRE(std::memcmp(part.row(y), whole.crop(rect).row(y), part.row_bytes()) == 0);
    }
  }
}

// Of noise, with a filter drawn for each row, in many chunks.
std::string encode(Size size, int type, int depth, Random& random) {
  std::string bytes;
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop info = png_create_info_struct(png);
  const auto write = [](png_structp from, png_bytep data, size_t count) {
    static_cast<std::string*>(png_get_io_ptr(from))->append(data, data + count);
  };
  png_set_write_fn(png, &bytes, write, nullptr);
  png_set_compression_buffer_size(png, 16 + random.below(2000));
  png_set_check_for_invalid_index(png, 0);
  png_set_IHDR(png, info, size.width, size.height, depth, type, PNG_INTERLACE_NONE, 0, 0);
  std::array<uint8_t, 3 * 256> noise;
  for (uint8_t& byte : noise) byte = random.below(256);
  if (type == PNG_COLOR_TYPE_PALETTE) {  // It may be shorter than the indices need.
    const int colours = 1 + random.below(1 << depth);
    png_set_PLTE(png, info, reinterpret_cast<png_color*>(noise.data()), colours);
    if (random.below(2) == 0)
      png_set_tRNS(png, info, &noise[9], 1 + random.below(colours), nullptr);
  } else if ((type & PNG_COLOR_MASK_ALPHA) == 0 && random.below(4) == 0) {
    png_color_16 key{};
    png_set_tRNS(png, info, nullptr, 0, &key);
  }
  png_set_filter(png, 0, PNG_ALL_FILTERS);
  png_write_info(png, info);
  std::vector<uint8_t> row(png_get_rowbytes(png, info));
  const int levels = 2 << random.below(8);  // Few make ties in Paeth's filter.
  for (int y = 0; y < size.height; ++y) {
    for (uint8_t& byte : row) byte = random.below(levels);
    if (y > 0) png_set_filter(png, 0, PNG_FILTER_NONE << std::min(random.below(7), 4));
    png_write_row(png, row.data());
  }
  png_write_end(png, nullptr);
  png_destroy_write_struct(&png, &info);
  return bytes;
}

TEST_CASE("PNG: every colour type, depth and filter") {
  Random random(1);
  for (const int type : {PNG_COLOR_TYPE_GRAY, PNG_COLOR_TYPE_PALETTE, PNG_COLOR_TYPE_GRAY_ALPHA,
                         PNG_COLOR_TYPE_RGB, PNG_COLOR_TYPE_RGB_ALPHA}) {
    const bool may_be_shallow = type == PNG_COLOR_TYPE_GRAY || type == PNG_COLOR_TYPE_PALETTE;
    for (int round = 0; round < 200; ++round) {
      INFO("type ", type, " in round ", round);
      const Size size{1 + random.below(60), 1 + random.below(60)};
      check_crops(encode(size, type, may_be_shallow ? 1 << round % 4 : 8, random), 4, random);
    }
  }
}

TEST_CASE("PNG: damage is noticed wherever the crop lies") {
  const std::string whole = test::seed("image/RGB.png");
  const DecodeOptions options;
  for (size_t at = whole.find("IDAT") + 4; at < whole.find("IEND") - 4; ++at) {
    std::string damaged = whole;
    damaged[at] ^= 4;
    Buffer buffer;
    CHECK_THROWS_AS(open_image(damaged, options)->decode({0, 0, 1, 1}, 1, buffer), DataError);
  }
}

TEST_CASE("WebP: a crop has the pixels of the whole image") {
  Random random(2);
  for (const std::string name : {"lossy_RGB", "lossy_RGBA", "lossless_RGB", "lossless_RGBA"}) {
    CAPTURE(name);
    for (int round = 0; round < 8; ++round) {
      check_crops(test::seed("image/" + name + ".webp"), 100, random);
    }
  }
}

}  // namespace
}  // namespace pyshard::image
