// Whatever the fast path accepts, libjpeg must accept too, and decode to the same pixels.
// The check for builds without libjpeg must find the damage that libjpeg finds.
#include "image/codecs/jpeg_check.h"
#include "image/codecs/registry.h"
#include "jpeg_comparison.h"

namespace pyshard::fuzz {
namespace {

using namespace image;
using jpeg::SeekTable;

// A table with a good checksum can say anything. It must not lead out of bounds.
void try_forged_table(jpeg::CropReader& reader, std::string_view input, const jpeg::Frame& frame,
                      Random& random) {
  jpeg::Points points = SeekTable::plan(input, frame);
  if (points.empty()) return;
  const int bits = static_cast<int>(frame.scan.size() * 8) + 1;
  for (jpeg::Point& point : points) {
    point.position = random.below(random.below(64) == 0 ? 1 << 28 : bits);
    for (int16_t& predictor : point.predictors) predictor = random.below(200) - 100;
  }
  const std::string forged = SeekTable::encode(points, input, frame);
  const auto table = SeekTable::open(forged, input, frame);
  expect(table.has_value(), "a table is read back");
  const test::Crop crop = test::draw_crop(frame, random);
  Buffer buffer;
  reader.decode(frame, table, crop.region, crop.reduction,
                Pixels::allocate(buffer, crop.region.size(), crop.channels));
}

void check_damage_is_noticed(std::string table, std::string jpeg, const jpeg::Frame& frame,
                             Random& random) {
  std::string& victim = random.below(2) == 0 ? table : jpeg;
  victim[random.below(static_cast<int>(victim.size()))] ^= 1 + random.below(255);
  expect(!SeekTable::open(table, jpeg, frame), "a damaged or stale table is noticed");
}

const DecodeOptions kSmallImages{.background = {}, .max_pixels = 1 << 18};

// The error in decoding a crop that is drawn from the file's bytes. It is empty if there is none.
// Nothing for a kind of JPEG that is left to Pillow.
std::optional<std::string> error_of(decltype(open_jpeg) open, std::string_view input) {
  try {
    const auto decoder = open(input, kSmallImages);
    if (!decoder) return std::nullopt;
    jpeg::Frame frame;
    frame.size = decoder->size();
    Random random(hash_bytes(input));
    const test::Crop crop = test::draw_crop(frame, random);
    Buffer buffer;
    decoder->decode(crop.region, crop.reduction, buffer);
  } catch (const NeedsPillow&) {
    const PillowJpeg jpeg = jpeg_for_pillow(input, kSmallImages).value();
    expect(jpeg.stream.ends_with("\xff\xd9"), "Pillow gets an end marker");
  } catch (const DataError& error) {
    return error.what();
  }
  return "";
}

void compare_check_with_libjpeg(std::string_view input) {
  const std::string ours = error_of(open_checked_jpeg, input).value_or("");
  const std::string theirs = error_of(open_jpeg, input).value_or(ours);
  if (ours.empty() == theirs.empty()) return;
  const auto mentions = [error = ours + theirs](const char* words) {
    return error.find(words) != std::string::npos;
  };
  if (mentions("bad Huffman code")) {
    // Where libjpeg-turbo leaves its faster loop, which overlooks these, depends on its buffering.
    const auto frame = jpeg::read_frame(input);
    expect(!frame || (!frame->progressive && frame->restart_interval == 0), "bad codes are found");
    return;
  }
  expect(ours.empty(), "the check passes what libjpeg decodes");
  // Pillow reports the errors that stop libjpeg, but not its warnings.
  expect(!mentions("ends before") && !mentions("instead of RST") && !mentions("limit of"),
         "the check finds what libjpeg only warns of");
}

}  // namespace

void check_jpeg(std::string_view input) {
  compare_check_with_libjpeg(input);
  const auto frame = jpeg::read_frame(input);
  if (!frame || frame->size.area() > 1 << 18) return;
  Random random(hash_bytes(input));
  // The scalar kernels come last. They are slow, and the same tests hold the others to them.
  const int fast = std::max(static_cast<int>(test::readers().size()) - 1, 1);
  auto& reader =
      *(random.below(8) == 0 ? test::readers().back() : test::readers()[random.below(fast)]);
  const test::Crop crop = test::draw_crop(*frame, random);
  const bool accepted = test::decodes_as_libjpeg(reader, input, std::nullopt, crop);

  if (const std::string made = reader.make_seek_table(input, *frame); !made.empty()) {
    expect(made.size() * 100 <= input.size() * 3, "a table is at most 3% of its image");
    const auto table = SeekTable::open(made, input, *frame);
    expect(table.has_value(), "a table fits its image");
    expect(test::decodes_as_libjpeg(reader, input, table, crop) == accepted,
           "a table changes only the speed");
    check_damage_is_noticed(made, std::string(input), *frame, random);
  }
  try_forged_table(reader, input, *frame, random);
}

}  // namespace pyshard::fuzz
