#include "image/codecs/jpeg_markers.h"
#include "image/codecs/registry.h"
#include "image/pipeline.h"
#include "support.h"

namespace pyshard::image {
namespace {

using test::seed;

std::vector<uint8_t> decode(std::string_view bytes, const DecodeOptions& options = {}) {
  const std::vector<char> exact(bytes.begin(), bytes.end());
  const Pipeline pipeline(options, {}, {{{}, {.channels_last = true}}}, 0);
  const auto decoder = open_image({exact.data(), exact.size()}, options);
  if (!decoder) return {};
  const Transformed image = std::move(pipeline.run(*decoder, 0, {})[0]);
  return {image.values.data(), image.values.data() + image.bytes};
}

TEST_CASE("lossless images give the pixels that were encoded") {
  std::vector<uint8_t> pattern(41 * 53 * 3);
  for (size_t i = 0; i < pattern.size(); ++i) {
    pattern[i] = 5 * (i / 3 % 53) + 3 * (i / 3 / 53) + 70 * (i % 3);
  }
  CHECK(decode(seed("image/RGB.png")) == pattern);
  CHECK(decode(seed("image/RGBA.png")) == pattern);
  CHECK(decode(seed("image/lossless_RGB.webp")) == pattern);
}

TEST_CASE("an image that is cut anywhere is refused, or has lost no pixel") {
  for (const std::string name : {"baseline2.jpg", "progressive2.jpg", "restarts.jpg", "RGB.png",
                                 "interlaced.png", "lossy_RGBA.webp", "lossless_RGB.webp"}) {
    const std::string bytes = seed("image/" + name);
    const auto whole = decode(bytes);
    REQUIRE(!whole.empty());
    for (size_t size = 12; size < bytes.size(); ++size) {
      INFO(name, " cut at ", size);
      std::vector<uint8_t> pixels;
      try {
        pixels = decode(bytes.substr(0, size));
      } catch (const DataError&) {
        continue;
      }
      CHECK(pixels == whole);
    }
  }
}

TEST_CASE("max_pixels is the most that is decoded") {
  for (const std::string name : {"baseline0.jpg", "RGB.png", "lossy_RGB.webp"}) {
    DecodeOptions options;
    options.max_pixels = 41 * 53;
    CHECK(decode(seed("image/" + name), options).size() == 41 * 53 * 3);
    --options.max_pixels;
    CHECK_THROWS_AS(open_image(seed("image/" + name), options), DataError);
  }
}

TEST_CASE("other images are left to Pillow") {
  CHECK(decode(seed("image/other.gif")).empty());
  CHECK(decode(seed("image/animated.webp")).empty());
}

TEST_CASE("the orientation is read from EXIF in both byte orders, and from XMP") {
  for (const std::string& name : test::seed_names("exif")) {
    CAPTURE(name);
    CHECK(jpeg_orientation(seed(name)) == (name.ends_with(".jpg") ? 6 : 1));
  }
}

}  // namespace
}  // namespace pyshard::image
