#include <algorithm>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "fuzz/harnesses.h"
#include "image/pipeline.h"

namespace pyshard::fuzz {
namespace {

using namespace image;

uint32_t crc32(std::span<const char> bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (0xedb88320 * (crc & 1));
  }
  return ~crc;
}

std::vector<char> with_png_checksums(std::string_view input) {
  std::vector<char> bytes(input.begin(), input.end());
  if (!input.starts_with("\x89PNG")) return bytes;
  for (size_t at = 8; at + 12 <= bytes.size();) {
    const size_t length = __builtin_bswap32(load<uint32_t>(&bytes[at]));
    if (length > bytes.size() - at - 12) break;
    const uint32_t crc = __builtin_bswap32(crc32({&bytes[at + 4], length + 4}));
    std::memcpy(&bytes[at + 8 + length], &crc, sizeof crc);
    at += length + 12;
  }
  return bytes;
}

DecodeOptions draw_options(Random& random) {
  DecodeOptions options{.max_pixels = 1 << 16};
  options.channels = random.below(3) == 0 ? 1 : 3;
  options.exif_orientation = random.below(2) == 0;
  if (random.below(2) == 0) options.background = Colour{10, 200, 90};
  options.reducing_gap = random.below(3);
  return options;
}

StepPtr draw_step(Random& random) {
  const Size size{1 + random.below(24), 1 + random.below(24)};
  const auto interpolation = static_cast<Interpolation>(random.below(4));
  const auto order = static_cast<PassOrder>(random.below(3));
  switch (random.below(7)) {
    case 0:
      return steps::resize(size, interpolation, order);
    case 1:
      return steps::resize_short_side(size.width, 64, interpolation, order);
    case 2:
      return steps::center_crop(size);
    case 3:
      return steps::random_crop(size, {random.below(2), 0, 0, 0}, random.below(2) == 0, {},
                                static_cast<PadMode>(random.below(4)));
    case 4:
      return steps::random_resized_crop(size, {0.01, 1}, {0.5, 2}, interpolation, order);
    case 5:
      return steps::random_horizontal_flip(0.5);
    default:
      return steps::rgb();
  }
}

void check_pipeline(std::string_view bytes, const DecodeOptions& options, Random& random) {
  std::vector<StepPtr> steps(random.below(4));
  for (StepPtr& step : steps) step = draw_step(random);
  const Format format{static_cast<Dtype>(random.below(4)), random.below(2) == 0};
  const Pipeline pipeline(options, steps, format, 0);
  const auto& size = pipeline.shape().size;
  std::vector<uint8_t> slot(size ? pipeline.bytes_for(*size) : 0);
  const auto decoder = open_image(bytes, options);
  if (!decoder) return;
  expect(decoder->size().area() <= options.max_pixels, "max_pixels holds");
  const Transformed result = pipeline.run(*decoder, random.bits(), size ? slot.data() : nullptr);
  expect(!size || result.size == *size, "an image has the size that its pipeline announced");
}

void check_region(std::string_view bytes, const DecodeOptions& options, Random& random) {
  const auto decoder = open_image(bytes, options);
  if (!decoder) return;
  const int reduction = std::min(1 << random.below(4), decoder->max_reduction());
  const Size size{(decoder->size().height + reduction - 1) / reduction,
                  (decoder->size().width + reduction - 1) / reduction};
  Rect rect{random.below(size.height), random.below(size.width)};
  rect.height = 1 + random.below(size.height - rect.top);
  rect.width = 1 + random.below(size.width - rect.left);
  std::array<Buffer, 2> buffers;
  const Pixels part = open_image(bytes, options)->decode(rect, reduction, buffers[0]);
  const Pixels whole = decoder->decode(Rect::all_of(size), reduction, buffers[1]);
  expect(part.size == rect.size() && part.channels == whole.channels, "a region has its shape");
  for (int y = 0; y < rect.height; ++y) {
    expect(std::memcmp(part.row(y), whole.crop(rect).row(y), part.row_bytes()) == 0,
           "a region has the pixels of the whole image");
  }
}

}  // namespace

// The last bytes also choose the options and the transform, so that inputs stay plain images.
void check_image(std::string_view input) {
  const std::vector<char> bytes = with_png_checksums(input);
  Random random(hash_bytes(input.substr(input.size() - std::min<size_t>(input.size(), 16))));
  const DecodeOptions options = draw_options(random);
  for (const auto check : {check_pipeline, check_region}) {
    try {
      check({bytes.data(), bytes.size()}, options, random);
    } catch (const DataError& error) {
      expect(*error.what() != '\0', "a refusal has a cause");
    }
  }
}

}  // namespace pyshard::fuzz
