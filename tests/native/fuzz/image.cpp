#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "fuzz/harnesses.h"
#include "image/codecs/png_chunks.h"
#include "image/codecs/registry.h"
#include "image/mask.h"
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

Style draw_style(Random& random) {
  using enum Interpolation;
  Style style{};
  style.arithmetic = static_cast<Arithmetic>(random.below(3));
  const int filters = style.arithmetic == Arithmetic::kPillow ? 3 : 2;
  style.interpolation = std::array{kNearest, kBilinear, kBicubic}[random.below(filters)];
  if (random.below(2) == 0) style.fill = Colour{1, 2, 3};
  return style;
}

StepPtr draw_operation(Random& random) {
  constexpr std::array kMost{0.0, 3.0, 3.0, 99.0,  99.0,  360.0, 3.0, 3.0,
                             3.0, 3.0, 8.0, 256.0, 255.0, 0.0,   0.0, 9.0};
  const int which = random.below(kMost.size());
  const bool has_sign = which <= static_cast<int>(Operation::kRotate);
  const Amount amount{{kMost[which]}, INFINITY, kMost[which], 1, false, false,
                      has_sign,       0,        {-1e3, 1e3},  {}};
  return steps::operation(static_cast<Operation>(which), amount, draw_style(random));
}

StepPtr draw_step(Random& random) {
  const Size size{1 + random.below(24), 1 + random.below(24)};
  const Resizing how{static_cast<Interpolation>(random.below(7)),
                     static_cast<ResizeRule>(random.below(5))};
  const auto pad_mode = static_cast<PadMode>(random.below(4));
  const Style style = draw_style(random);
  const Jitter jitter{0.5, {0.5, 2}, random.below(2) == 0};
  const std::array choices{
      steps::resize(size, how),
      steps::resize_short_side(size.width, 64, how),
      steps::resize_short_side({}, size.width, how),
      steps::resize_keep_ratio(size, 1, jitter, jitter, how),
      steps::resize_to_patches({4, 4}, size.width, how),
      steps::scale_jitter(size, {0.1, 2}, how),
      steps::random_shortest_size({size.height, size.width}, 64, how),
      steps::crop_or_pad(size, static_cast<Placement>(random.below(3)), {}, pad_mode),
      steps::trim(random.below(4)),
      steps::random_crop(size, {random.below(2), 0, 0, 0}, random.below(2) == 0, {}, pad_mode),
      steps::random_resized_crop(size, {0.01, 1}, {0.5, 2}, how),
      steps::random_area_crop({0.01, 1}, {0.5, 2}),
      steps::random_horizontal_flip(0.5),
      steps::random_vertical_flip(0.5),
      steps::padding({random.below(9), 0, 1, random.below(9)}, {}, pad_mode),
      steps::random_rotation({-180, 180}, random.below(2) == 0, {}, style),
      steps::random_affine({-180, 180}, {1, 1}, {0.01, 9}, {Range{-89, 89}, Range{-89, 89}}, {},
                           style),
      steps::random_perspective(1, style),
      steps::grayscale(1 + 2 * random.below(2), style.arithmetic),
      steps::color_jitter({Range{0, 1e6}, Range{0, 2}, Range{0, 2}, Range{-0.5, 0.5}},
                          style.arithmetic),
      steps::gaussian_blur({1 + 2 * random.below(4), 1 + 2 * random.below(4)}, {0.1, 3}),
      steps::either(0.5, {draw_operation(random)}, {steps::resize(size, how)}),
      steps::choose({{draw_operation(random)}, {draw_operation(random)}}, {}, {0, 3}, true),
      steps::aug_mix(draw_operation(random), 3, 1, static_cast<Mixing>(random.below(3))),
      steps::random_erasing({0, 1}, {0.2, 5}, Values{1}, true),
      steps::rgb(),
      draw_operation(random),
  };
  return choices[random.below(choices.size())];
}

StepPtr draw_step_on_floats(Random& random) {
  const Size size{1 + random.below(24), 1 + random.below(24)};
  const Resizing how{static_cast<Interpolation>(random.below(7)), ResizeRule::kFloatTensor};
  const auto pad_mode = static_cast<PadMode>(random.below(4));
  const std::array choices{
      steps::resize(size, how),
      steps::crop_or_pad(size, Placement::kRandom, {-1.5, 0, 300}, pad_mode),
      steps::random_horizontal_flip(0.5),
      steps::rgb(),
  };
  return choices[random.below(choices.size())];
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
    format = {static_cast<Dtype>(random.below(4)), random.below(2) == 0};
    for (int i = format.dtype == Dtype::kUint8 ? 0 : random.below(4); i > 0; --i) {
      steps.push_back(draw_step_on_floats(random));
    }
    if (random.below(2) == 0) continue;
    const auto with = static_cast<ErasedWith>(random.below(3));
    steps.push_back(format.dtype == Dtype::kUint8
                        ? steps::random_erasing({0, 1}, {0.2, 5}, Values{1}, false)
                        : steps::erase_several({0, 1}, {0.2, 5}, {1, 3}, with));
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
    expect(!size || results[view].geometry.size == *size, "a view has the size that was announced");
  }

  const Geometry& leader = results.front().geometry;
  const MaskPipeline mask("ab", std::string(512, 'c'), leader.size, options.max_pixels, false);
  const Size stored = leader.stored;
  const std::vector<uint8_t> values(2 * stored.area());
  const Plane plane{values.data(), stored, ptrdiff_t{2} * stored.width, 2};
  expect(mask.run(plane, &leader, nullptr).geometry.size == leader.size, "a mask keeps up");
  const auto from_png = mask.run(bytes, &leader, nullptr);
  expect(!from_png || from_png->geometry.size == leader.size, "so does one that is decoded");
}

void check_region(std::string_view bytes, const DecodeOptions& options, Random& random) {
  DecodeOptions plain = options;
  plain.fast = false;
  const auto decoder = open_image(bytes, plain);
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

// The fast path for PNG refuses a crop exactly if libpng does.
void check_png_verdict(std::string_view bytes, const DecodeOptions& options, Random& random) {
  const auto decoder = bytes.starts_with("\x89PNG") ? open_image(bytes, options) : nullptr;
  if (!decoder) return;
  const Rect rect{0, 0, 1 + random.below(decoder->size().height), decoder->size().width};
  std::array<std::optional<std::vector<uint8_t>>, 2> results;
  for (const bool fast : {false, true}) {
    DecodeOptions chosen = options;
    chosen.fast = fast;
    Buffer buffer;
    try {
      const Pixels pixels = open_image(bytes, chosen)->decode(rect, 1, buffer);
      const uint8_t* const last = pixels.row(rect.height - 1);
      results[fast].emplace(last, last + pixels.row_bytes());
    } catch (const DataError&) {
      continue;
    }
  }
  expect(results[0] == results[1], "a damaged PNG gives the same with and without the fast path");
  check_png_crcs(bytes);
}

}  // namespace

// The last bytes also choose the options and the transform, so that inputs stay plain images.
void check_image(std::string_view input) {
  const std::vector<char> bytes = with_png_checksums(input);
  Random random(hash_bytes(input.substr(input.size() - std::min<size_t>(input.size(), 16))));
  const DecodeOptions options = draw_options(random);
  for (const auto check : {check_pipeline, check_region, check_png_verdict}) {
    try {
      check({bytes.data(), bytes.size()}, options, random);
    } catch (const DataError& error) {
      expect(*error.what() != '\0', "a refusal has a cause");
    }
  }
}

}  // namespace pyshard::fuzz
