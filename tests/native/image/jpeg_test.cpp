// The JPEG fast path must take all of these itself, and equal libjpeg byte for byte.
#include <cstdio>
#include <cstdlib>
#include <filesystem>

// clang-format off
#include <jpeglib.h>
// clang-format on

#include "image/canvas.h"
#include "image/codecs/registry.h"
#include "io/mapping.h"
#include "jpeg_comparison.h"
#include "support.h"

// Null without a sanitizer.
extern "C" [[gnu::weak]] size_t __sanitizer_get_current_allocated_bytes();

namespace pyshard::image::jpeg {
namespace {

enum class Content : uint8_t { kSmooth, kNoise, kBlackAndWhite, kFlat, kHalfFlat };

struct Recipe {
  Size size;
  int sampling = 0;  // Grey, 4:4:4, 4:2:2, 4:2:0.
  int quality = 90;
  bool optimised = false;
  int restart_interval = 0;
  Content content = Content::kSmooth;
  std::array<int, 3> tables{0, 1, 1};   // Huffman's, by component.
  bool grey_in_twos = false;            // A sampling of 2x2, which changes none of its bits.
  std::vector<jpeg_scan_info> scans{};  // It is progressive if there are any.
};

uint8_t level_at(const Recipe& recipe, int y, size_t i, Random& random) {
  switch (recipe.content) {
    case Content::kSmooth:
      return (3 * y + i + 70 * (i % 3) + random.below(6)) % 256;
    case Content::kNoise:
      return random.below(256);
    case Content::kBlackAndWhite:
      return 255 * random.below(2);
    case Content::kFlat:
      return 77;
    default:
      return y < recipe.size.height / 2 ? 200 : random.below(256);
  }
}

std::string encode(const Recipe& recipe, Random& random) {
  jpeg_compress_struct info{};
  jpeg_error_mgr errors{};
  info.err = jpeg_std_error(&errors);
  jpeg_create_compress(&info);
  unsigned char* bytes = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &bytes, &size);
  info.image_height = recipe.size.height;
  info.image_width = recipe.size.width;
  info.input_components = recipe.sampling == 0 ? 1 : 3;
  info.in_color_space = recipe.sampling == 0 ? JCS_GRAYSCALE : JCS_RGB;
  jpeg_set_defaults(&info);
  jpeg_set_quality(&info, recipe.quality, TRUE);
  info.comp_info[0].h_samp_factor = recipe.sampling >= 2 ? 2 : 1;
  info.comp_info[0].v_samp_factor = recipe.sampling == 3 ? 2 : 1;
  if (recipe.grey_in_twos) info.comp_info[0].h_samp_factor = info.comp_info[0].v_samp_factor = 2;
  for (int c = 0; c < info.num_components; ++c) {
    info.comp_info[c].dc_tbl_no = info.comp_info[c].ac_tbl_no = recipe.tables[c];
  }
  info.optimize_coding = recipe.optimised ? TRUE : FALSE;
  info.restart_interval = recipe.restart_interval;
  if (!recipe.scans.empty()) {
    info.scan_info = recipe.scans.data();
    info.num_scans = static_cast<int>(recipe.scans.size());
  }
  jpeg_start_compress(&info, TRUE);
  std::vector<uint8_t> row(size_t{1} * recipe.size.width * info.input_components);
  for (int y = 0; y < recipe.size.height; ++y) {
    for (size_t i = 0; i < row.size(); ++i) row[i] = level_at(recipe, y, i, random);
    JSAMPROW pointer = row.data();
    jpeg_write_scanlines(&info, &pointer, 1);
  }
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  const std::string jpeg(reinterpret_cast<char*>(bytes), size);
  std::free(bytes);
  return jpeg;
}

// Any regular order: bands of any width, up to three refinements, and DC scans of any components.
std::vector<jpeg_scan_info> draw_scans(int components, Random& random) {
  std::vector<std::vector<jpeg_scan_info>> series;
  const auto add = [&](int component, int count, int first, int last) {
    auto& scans = series.emplace_back();
    for (int shift = random.below(4), earlier = 0; shift >= 0; earlier = shift--) {
      scans.push_back(
          {count, {component, component + 1, component + 2}, first, last, earlier, shift});
    }
  };
  for (int c = 0, count = 0; c < components; c += count) {
    add(c, count = 1 + random.below(components - c), 0, 0);
  }
  const size_t dc_series = series.size();
  for (int c = 0; c < components; ++c) {
    for (int first = 1, band = 0, last = 0; first < kBlockValues; first = last + 1, ++band) {
      last = band == 2 || random.below(2) == 0 ? 63 : first + random.below(kBlockValues - first);
      add(c, 1, first, last);
    }
  }
  std::vector<jpeg_scan_info> all;
  for (size_t taken = 0; !series.empty(); ++taken) {
    // Each component's first DC scan comes before its others.
    const size_t i =
        taken < dc_series ? dc_series - 1 - taken : random.below(static_cast<int>(series.size()));
    all.push_back(series[i].front());
    series[i].erase(series[i].begin());
    if (series[i].empty()) series.erase(series.begin() + i);
  }
  return all;
}

// Returns whether the image has a seek table.
bool check_crops(std::string_view jpeg, int crops, Random& random) {
  const Frame frame = read_frame(jpeg).value();
  const std::string made = test::readers().front()->make_seek_table(jpeg, frame);
  const auto table = SeekTable::open(made, jpeg, frame);
  REQUIRE(table.has_value() == !made.empty());
  REQUIRE(made.size() * 100 <= jpeg.size() * 3);
  REQUIRE(test::decodes_as_libjpeg(*test::readers().front(), jpeg, {}, {Rect::all_of(frame.size)}));
  for (const auto& reader : test::readers()) {
    for (int i = 0; i < crops; ++i) {
      const bool seeks = random.below(2) == 0;
      const test::Crop crop = test::draw_crop(frame, random);
      INFO("rows from ", crop.region.top, ", columns from ", crop.region.left, ", reduced by ",
           crop.reduction, seeks ? ", with a table" : "");
      REQUIRE(test::decodes_as_libjpeg(*reader, jpeg, seeks ? table : std::nullopt, crop));
    }
  }
  return table.has_value();
}

TEST_CASE("every small size") {
  Random random(1);
  for (int sampling = 0; sampling < 4; ++sampling) {
    for (int height = 1; height <= 19; ++height) {
      for (int width = 1; width <= 19; ++width) {
        INFO(width, "x", height, " in sampling ", sampling);
        Recipe recipe{.size = {height, width}, .sampling = sampling, .content = Content::kNoise};
        check_crops(encode(recipe, random), 2, random);
        recipe.scans = draw_scans(sampling == 0 ? 1 : 3, random);
        check_crops(encode(recipe, random), 1, random);
      }
    }
  }
}

TEST_CASE("qualities, samplings, tables, restart intervals and crops") {
  Random random(2);
  int with_table = 0;
  for (int round = 0; round < 400; ++round) {
    const int most = round % 10 == 0 ? 500 : 130;
    Recipe recipe{.size = {1 + random.below(most), 1 + random.below(most)}};
    recipe.sampling = random.below(4);
    recipe.quality = round % 4 == 0 ? 100 : 1 + random.below(100);
    recipe.optimised = random.below(2) == 0;
    recipe.restart_interval = random.below(3) == 0 ? 1 + random.below(1 << random.below(9)) : 0;
    recipe.content = static_cast<Content>(random.below(5));
    if (round % 3 == 0) recipe.tables = {random.below(2), random.below(2), random.below(2)};
    INFO("round ", round);
    with_table += check_crops(encode(recipe, random), 3, random) ? 1 : 0;
    recipe.scans = draw_scans(recipe.sampling == 0 ? 1 : 3, random);
    recipe.grey_in_twos = recipe.sampling == 0 && round % 2 == 0;
    REQUIRE(!check_crops(encode(recipe, random), 2, random));
  }
  CHECK(with_table > 100);
}

TEST_CASE("rows of several runs, with symbols so long that rounds run out of bits") {
  Random random(9);
  for (int sampling = 0; sampling < 4; ++sampling) {
    const Recipe recipe{.size = {40, 2 * kBlockSide * kBlocksPerRun + 50},
                        .sampling = sampling,
                        .quality = 100,
                        .content = Content::kBlackAndWhite};
    check_crops(encode(recipe, random), 3, random);
  }
}

TEST_CASE("a stream that repeats exactly, so that a wrong guess never synchronises") {
  Random random(3);
  for (int sampling = 0; sampling < 4; ++sampling) {
    check_crops(
        encode({.size = {700, 900}, .sampling = sampling, .content = Content::kFlat}, random), 1,
        random);
  }
}

TEST_CASE("what looks wrong is left to libjpeg") {
  Random random(4);
  Recipe recipe{.size = {96, 96}, .sampling = 3, .content = Content::kNoise};
  const std::string plain = encode(recipe, random);
  recipe.restart_interval = 4;
  const std::string restarts = encode(recipe, random);
  const size_t marker = restarts.find("\xff\xd2", 700);
  const auto changed = [](std::string jpeg, size_t at, size_t count, std::string_view by) {
    return jpeg.replace(at, count, by);
  };
  for (const std::string& jpeg : {
           plain.substr(0, plain.size() - 2),
           plain.substr(0, plain.size() / 2) + "\xff\xd9",
           changed(plain, 2000, 10, {"\xff\0\xff\0\xff\0\xff\0\xff\0", 10}),
           changed(plain, 2000, 2, "\xff\xd0"),
           changed(restarts, marker, 2, "\xff\xd3"),
           changed(restarts, marker, 2, ""),
           changed(restarts, marker, 0, "junk"),
           changed(restarts, marker - 20, 20, ""),
       }) {
    auto& reader = *test::readers().front();
    CHECK(!test::decodes_as_libjpeg(reader, jpeg, {}, {Rect::all_of(recipe.size)}));
    CHECK(reader.make_seek_table(jpeg, read_frame(jpeg).value()).empty());
  }
  CHECK(!read_frame(test::seed("image/baseline_CMYK.jpg")));
}

TEST_CASE("a progressive image that lacks a scan, or part of one, is left to libjpeg") {
  Random random(9);
  Recipe recipe{.size = {40, 40}, .sampling = 3, .content = Content::kNoise};
  recipe.scans = draw_scans(3, random);
  const std::string whole = encode(recipe, random);
  const size_t first = whole.size() - read_frame(whole).value().scan.size();
  for (size_t size = first; size + 3 < whole.size(); ++size) {
    INFO("cut at ", size);
    const std::string cut = whole.substr(0, size) + "\xff\xd9";
    REQUIRE(!test::decodes_as_libjpeg(*test::readers().front(), cut, {}, {{0, 0, 40, 40}}));
  }
}

TEST_CASE("damage just below a crop is noticed wherever libjpeg notices it") {
  Random random(6);
  for (Recipe recipe : {Recipe{.size = {}, .grey_in_twos = true}, Recipe{.size = {}, .sampling = 0},
                        Recipe{.size = {}, .sampling = 2}, Recipe{.size = {}, .sampling = 3}}) {
    recipe.size = {56, 24};
    recipe.content = Content::kNoise;
    const std::string whole = encode(recipe, random);
    check_crops(whole, 10, random);
    const size_t scan = read_frame(whole).value().scan.size();
    for (size_t lost = 10; lost < scan; lost += scan / 8) {
      const std::string cut = whole.substr(0, whole.size() - lost) + "\xff\xd9";
      for (int y = 0; y < recipe.size.height; ++y) {
        INFO("sampling ", recipe.sampling, ", ", lost, " bytes lost, row ", y);
        REQUIRE_NOTHROW(
            test::decodes_as_libjpeg(*test::readers().front(), cut, {}, {{y, 0, 1, 8}}));
      }
    }
  }
}

// Nothing for a bad image.
std::vector<uint8_t> resized(Decoder& decoder, const DecodeOptions& options, Random random) {
  Scratch scratch;
  Canvas canvas(decoder, 1 + random.below(2) * random.below(8), options, scratch);
  const Size size = canvas.size();
  const int top = random.below(size.height);
  const int left = random.below(size.width);
  canvas.crop({top, left, size.height - top, size.width - left});
  canvas.resize({1 + random.below(80), 1 + random.below(80)},
                static_cast<Interpolation>(random.below(7)),
                static_cast<ResizeRule>(random.below(5)));
  if (random.below(2) == 0) canvas.flip();
  if (random.below(2) == 0) canvas.turn_over();
  std::vector<uint8_t> levels(canvas.size().area() * options.channels);
  try {
    if (random.below(2) == 0) canvas.pixels();
    canvas.write({.channels_last = random.below(2) == 0}, levels.data());
  } catch (const DataError&) {
    return {};
  }
  return levels;
}

TEST_CASE("resizing while decoding changes no pixel, even if libjpeg takes over half way") {
  Random random(10);
  for (int round = 0; round < 400; ++round) {
    CAPTURE(round);
    const Size size{1 + random.below(200), 1 + random.below(200)};
    std::string jpeg =
        encode({.size = size, .sampling = round % 4, .content = Content::kHalfFlat}, random);
    // The coarsest steps make the noise in the lower half too large for the fast path.
    if (round % 3 == 0)
      jpeg.replace(jpeg.find("\xff\xdb") + 6, kBlockValues - 1, kBlockValues - 1, '\xff');
    const DecodeOptions options{.channels = round % 5 == 0 ? 1 : 3,
                                .background = {},
                                .reducing_gap = 1.0 * random.below(2)};
    const Random draws(random.bits());
    const auto expected = resized(*open_jpeg(jpeg, options), options, draws);
    REQUIRE(resized(*open_fast_jpeg(jpeg, options, {}), options, draws) == expected);
  }
}

TEST_CASE("a decoder starts from its seek table") {
  Random random(7);
  const std::string jpeg = encode({.size = {96, 96}, .content = Content::kNoise}, random);
  const Frame frame = read_frame(jpeg).value();
  const std::string made = make_seek_table(jpeg);
  const SeekTable table = SeekTable::open(made, jpeg, frame).value();
  Points points = SeekTable::plan(jpeg, frame);
  for (Point& point : points) {
    point = table.at(point.row, point.column);
    point.predictors[0] += 20;
  }
  const auto pixels_with = [&](std::string_view seek_table) {
    const DecodeOptions options{.channels = 1, .background = {}};
    Buffer buffer;
    const Pixels row =
        open_fast_jpeg(jpeg, options, seek_table)->decode({50, 50, 1, 30}, 1, buffer);
    return std::vector(row.data, row.data + row.row_bytes());
  };
  CHECK(pixels_with(made) == pixels_with({}));
  CHECK(pixels_with(SeekTable::encode(points, jpeg, frame)) != pixels_with({}));
}

TEST_CASE("a reader lets go of a great many restart intervals" *
          doctest::skip(__sanitizer_get_current_allocated_bytes == nullptr)) {
  Random random(8);
  const std::string jpeg =
      encode({.size = {2400, 2400}, .restart_interval = 1, .content = Content::kFlat}, random);
  CropReader reader(kernels());
  Buffer buffer;
  const Pixels out = Pixels::allocate(buffer, {300, 300}, 1);
  const size_t before = __sanitizer_get_current_allocated_bytes();
  REQUIRE(reader.decode(read_frame(jpeg).value(), {}, Rect::all_of(out.size), 8, out));
  CHECK(__sanitizer_get_current_allocated_bytes() < before + 1'200'000);
}

TEST_CASE("every real JPEG" * doctest::skip(std::getenv("PYSHARD_TEST_DATA") == nullptr)) {
  namespace fs = std::filesystem;
  Random random(5);
  int photos = 0;
  for (const auto& entry : fs::recursive_directory_iterator(std::getenv("PYSHARD_TEST_DATA"))) {
    if (!entry.is_regular_file() || entry.file_size() == 0) continue;
    INFO(entry.path().string());
    const io::Mapping file(entry.path().string());
    const auto frame = read_frame(file.bytes());
    if (!frame || frame->size.area() > 1 << 24) continue;
    if (entry.path().parent_path().filename() == "photos") {
      photos += check_crops(file.bytes(), 1, random) ? 1 : 0;
      continue;
    }
    for (const auto& reader : test::readers()) {  // Some of the others are damaged.
      CHECK_NOTHROW(
          test::decodes_as_libjpeg(*reader, file.bytes(), {}, {Rect::all_of(frame->size)}));
    }
  }
  CHECK(photos > 200);
}

}  // namespace
}  // namespace pyshard::image::jpeg
