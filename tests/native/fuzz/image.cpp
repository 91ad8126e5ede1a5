#include <algorithm>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "fuzz/harnesses.h"
#include "image/codecs/registry.h"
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
  const auto order = static_cast<ResizeRule>(random.below(3));
  switch (random.below(15)) {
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
    case 6:
      return steps::random_vertical_flip(0.5);
    case 7:
      return steps::padding({random.below(9), 0, 1, random.below(9)}, {},
                            static_cast<PadMode>(random.below(4)));
    case 8:
      return steps::grayscale(1 + 2 * random.below(2));
    case 9:
      return steps::color_jitter({Range{0, 1e6}, Range{0, 2}, Range{0, 2}, Range{-0.5, 0.5}});
    case 10:
      return steps::gaussian_blur({1 + 2 * random.below(4), 1 + 2 * random.below(4)}, {0.1, 3});
    case 11:
      return steps::either(0.5, {steps::solarize(128)}, {steps::center_crop(size)});
    case 12:
    case 13:
      return steps::auto_augment(3, {{0.9, 3, 0.3, 100, 0.9, 3, 99}}, random.below(2) == 0, {});
    default:
      return steps::rgb();
  }
}

Steps draw_steps(Random& random) {
  Steps steps(random.below(3));
  for (StepPtr& step : steps) step = draw_step(random);
  return steps;
}

void check_pipeline(std::string_view bytes, const DecodeOptions& options, Random& random) {
  std::vector<View> views(1 + random.below(3));
  for (auto& [steps, format] : views) {
    steps = draw_steps(random);
    if (random.below(2) == 0) steps.push_back(steps::random_erasing({0, 1}, {0.2, 5}, Values{1}));
    format = {static_cast<Dtype>(random.below(4)), random.below(2) == 0};
  }
  const Pipeline pipeline(options, draw_steps(random), views, 0);
  std::vector<std::vector<uint8_t>> memory;
  std::vector<uint8_t*> slots;
  for (const Shape& shape : pipeline.shapes()) {
    if (!shape.size) break;
    slots.push_back(memory.emplace_back(pipeline.slot_bytes(slots.size())).data());
  }
  if (slots.size() < views.size()) slots.clear();
  const auto decoder = open_image(bytes, options);
  if (!decoder) return;
  expect(decoder->size().area() <= options.max_pixels, "max_pixels holds");
  const auto results = pipeline.run(*decoder, random.bits(), slots);
  for (size_t view = 0; view < views.size(); ++view) {
    const auto& size = pipeline.shapes()[view].size;
    expect(!size || results[view].size == *size, "a view has the size that was announced");
  }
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
