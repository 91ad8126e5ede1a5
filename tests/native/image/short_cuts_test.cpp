// The short cuts for PNG and WebP must give what their libraries give for the whole image.
#include <png.h>
#include <zlib.h>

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
std::string encode(Size size, int type, int depth, Random& random,
                   int interlace = PNG_INTERLACE_NONE) {
  std::string bytes;
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop info = png_create_info_struct(png);
  const auto write = [](png_structp from, png_bytep data, size_t count) {
    static_cast<std::string*>(png_get_io_ptr(from))->append(data, data + count);
  };
  png_set_write_fn(png, &bytes, write, nullptr);
  png_set_compression_buffer_size(png, 16 + random.below(2000));
  png_set_check_for_invalid_index(png, 0);
  png_set_IHDR(png, info, size.width, size.height, depth, type, interlace, 0, 0);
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
  for (int y = 0, rows = size.height * png_set_interlace_handling(png); y < rows; ++y) {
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

TEST_CASE("PNG: crops of the kinds that only libpng decodes") {
  Random random(3);
  for (int round = 0; round < 100; ++round) {
    CAPTURE(round);
    const Size size{1 + random.below(40), 1 + random.below(40)};
    check_crops(encode(size, PNG_COLOR_TYPE_RGB, 16, random), 4, random);
    check_crops(encode(size, PNG_COLOR_TYPE_RGB, 8, random, PNG_INTERLACE_ADAM7), 4, random);
  }
}

// Of the first `height` rows. The answer must be the same with and without the short cuts.
bool is_refused(std::string_view bytes, int height) {
  std::array<bool, 2> refused{};
  for (const bool fast : {false, true}) {
    DecodeOptions options;
    options.fast = fast;
    Buffer buffer;
    try {
      open_image(bytes, options)->decode({0, 0, height, 1}, 1, buffer);
    } catch (const DataError&) {
      refused[fast] = true;
    }
  }
  CHECK(refused[0] == refused[1]);
  return refused[1];
}

TEST_CASE("PNG: a changed byte or a cut is noticed wherever the crop lies") {
  Random random(4);
  for (const int depth : {8, 16}) {
    for (const int interlace : {PNG_INTERLACE_NONE, PNG_INTERLACE_ADAM7}) {
      const std::string whole = encode({40, 12}, PNG_COLOR_TYPE_RGB, depth, random, interlace);
      const size_t end = whole.rfind("IEND") - 4;
      CHECK(!is_refused(whole, 1));
      CHECK(!is_refused(whole.substr(0, end), 1));
      for (size_t at = whole.find("IDAT"); at < end; ++at) {
        INFO("depth ", depth, ", interlace ", interlace, ", byte ", at);
        std::string damaged = whole;
        damaged[at] ^= 4;
        CHECK(is_refused(damaged, 1));
        CHECK(is_refused(whole.substr(0, at), 1));
      }
    }
  }
}

// A grey PNG of 8 x 8 pixels with right CRCs, whatever its zlib stream holds.
std::string with_stream(const std::string& stream) {
  using namespace std::string_literals;
  std::string bytes = "\x89PNG\r\n\x1a\n";
  const auto add_number = [&](uint32_t number) {
    for (int shift = 24; shift >= 0; shift -= 8) bytes.push_back(number >> shift);
  };
  for (const auto& chunk : {"IHDR\0\0\0\10\0\0\0\10\10\0\0\0\0"s, "IDAT" + stream, "IEND"s}) {
    add_number(chunk.size() - 4);
    bytes += chunk;
    add_number(crc32(0, unsigned_data(chunk), chunk.size()));
  }
  return bytes;
}

std::string compressed(const std::string& rows) {
  std::array<uint8_t, 200> out;
  uLongf size = out.size();
  compress(out.data(), &size, unsigned_data(rows), rows.size());
  return {out.data(), out.data() + size};
}

TEST_CASE("PNG: damage under right CRCs is noticed down to the crop's last row") {
  constexpr size_t kRow = 9;
  std::string rows(8 * kRow, '\1');
  CHECK(!is_refused(with_stream(compressed(rows)), 8));
  CHECK(!is_refused(with_stream(compressed(rows + "surplus")), 8));

  std::string wrong_adler = compressed(rows);
  wrong_adler.back() ^= 1;
  CHECK(!is_refused(with_stream(wrong_adler), 7));
  CHECK(is_refused(with_stream(wrong_adler), 8));

  const std::string too_short = with_stream(compressed(rows.substr(0, 5 * kRow)));
  CHECK(!is_refused(too_short, 5));
  CHECK(is_refused(too_short, 6));

  rows[5 * kRow] = 5;  // There is no such filter.
  CHECK(!is_refused(with_stream(compressed(rows)), 5));
  CHECK(is_refused(with_stream(compressed(rows)), 6));
}

TEST_CASE("WebP: a cut is noticed wherever the crop lies") {
  for (const std::string name : {"lossy_RGB", "lossy_RGBA", "lossless_RGB", "lossless_RGBA"}) {
    const std::string whole = test::seed("image/" + name + ".webp");
    for (size_t size = 12; size < whole.size(); ++size) {
      INFO(name, " cut at ", size);
      CHECK(is_refused(whole.substr(0, size), 1));
    }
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
