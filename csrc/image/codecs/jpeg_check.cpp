// See Note [JPEG without libjpeg]. Unlike the fast path's parser, this one is exactly as lenient as
// libjpeg, because a file that it refuses is a bad sample.
#include "image/codecs/jpeg_check.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "base/bytes.h"
#include "base/error.h"
#include "base/limits.h"
#include "image/codecs/jpeg_markers.h"
#include "image/jpeg/huffman.h"
#include "image/kernels/dct.h"

namespace pyshard::image {
namespace {

using namespace std::string_view_literals;

constexpr int kFirstRestart = 0xd0;
constexpr int kEndMarker = 0xd9;
constexpr std::string_view kEnd = "\xff\xd9";
constexpr size_t kTables = 4;
constexpr int kLastValue = kBlockValues - 1;

[[noreturn]] void fail(const std::string& problem) { throw DataError("bad JPEG: " + problem); }
[[noreturn]] void fail_as_cut() { fail("its data ends before the image does"); }
[[noreturn]] void fail_for_code() { fail("Corrupt JPEG data: bad Huffman code"); }

void require(bool holds, const char* segment) {
  if (!holds) fail(std::string("its ") + segment + " is invalid");
}

bool is_restart(int marker) { return (marker & ~7) == kFirstRestart; }

// Removes everything up to and including the next marker. The end of the file counts as one.
int take_marker(std::string_view& rest) {
  while (true) {
    const size_t code = rest.find_first_not_of('\xff', rest.find('\xff'));
    if (code == std::string_view::npos) {
      rest.remove_prefix(rest.size());
      return kEndMarker;
    }
    const int marker = unsigned_data(rest)[code];
    rest.remove_prefix(code + 1);
    if (marker != 0) return marker;
  }
}

// Removes a scan's data, with its restart markers.
void skip_scan(std::string_view& rest) {
  for (std::string_view ahead = rest; is_restart(take_marker(ahead));) rest = ahead;
}

// The tables of the standard's annex K, which Motion JPEG frames leave out.
std::string standard_table(bool dc, size_t id) {
  if (dc) {
    return std::string(id == 0 ? "\0\1\5\1\1\1\1\1\1\0\0\0\0\0\0\0"sv
                               : "\0\3\1\1\1\1\1\1\1\1\1\0\0\0\0\0"sv)
        .append("\0\1\2\3\4\5\6\7\x08\x09\x0a\x0b"sv);
  }
  std::string table(
      id == 0 ? "\0\2\1\3\3\2\4\3\5\5\4\4\0\0\1\x7d"
                "\x01\x02\x03\x00\x04\x11\x05\x12\x21\x31\x41\x06\x13\x51\x61\x07\x22\x71\x14"
                "\x32\x81\x91\xa1\x08\x23\x42\xb1\xc1\x15\x52\xd1\xf0\x24\x33\x62\x72\x82"sv
              : "\0\2\1\2\4\4\3\4\7\5\4\4\0\1\2\x77"
                "\x00\x01\x02\x03\x11\x04\x05\x21\x31\x06\x12\x41\x51\x07\x61\x71\x13\x22\x32"
                "\x81\x08\x14\x42\x91\xa1\xb1\xc1\x09\x23\x33\x52\xf0\x15\x62\x72\xd1\x0a\x16"
                "\x24\x34\xe1\x25\xf1"sv);
  // The codes of 16 bits are for all other symbols, in ascending order.
  for (int symbol = 0; symbol < 256; ++symbol) {
    const auto byte = static_cast<char>(symbol);
    if (symbol % 16 >= 1 && symbol % 16 <= 10 && table.find(byte, 16) == std::string::npos) {
      table += byte;
    }
  }
  return table;
}

struct Component {
  int id = 0;
  Size sampling;
  bool was_in_scan = false;
  // For a progressive image, with bit k for value k in zigzag order:
  uint64_t complete = 0;          // The values whose last bit has come.
  std::vector<uint64_t> nonzero;  // For each block, the values that are not zero.
};

struct Scan {
  struct Part {
    Component* component;
    size_t dc;
    size_t ac;
  };
  std::vector<Part> parts;
  int first = 0;
  int last = 0;
  int earlier_shift = 0;
  int shift = 0;
};

// What the segments have said so far.
struct Segments {
  // Reads on to the data of the next scan. False at the end of the image, or if `is_unsupported`.
  bool next_scan();

  std::string_view rest;
  std::string_view padding;  // What completes a segment in which the file ends.
  bool is_unsupported = false;
  bool progressive = false;
  bool arithmetic = false;
  Size size;
  Size sampling;  // The largest of any component.
  std::vector<Component> components;
  std::array<std::array<std::string_view, kTables>, 2> huffman;
  int restart_interval = 0;
  Scan scan;

 private:
  std::string_view take_body();
  void take_frame(int marker, std::string_view body);
  void take_huffman_tables(std::string_view body);
  void take_scan(std::string_view body);

  std::string cut_segment_;
};

bool Segments::next_scan() {
  while (true) {
    const int marker = take_marker(rest);
    if (marker == kEndMarker) return false;
    if (marker == 0x01 || is_restart(marker)) continue;
    if (marker == 0xda) {
      take_scan(take_body());
      return true;
    }
    if (marker == 0xc4) {
      take_huffman_tables(take_body());
    } else if (marker == 0xdd) {
      const std::string_view body = take_body();
      require(body.size() == 2, "restart interval");
      restart_interval = unsigned_data(body)[0] << 8 | unsigned_data(body)[1];
    } else if (marker == 0xcc || marker == 0xdb || marker == 0xdc || marker == 0xfe ||
               marker >> 4 == 0xe) {
      take_body();  // Pillow reports the errors in these.
    } else if (marker >> 4 != 0xc) {
      fail("it has an unexpected marker");
    } else if ((marker & 7) <= 2 && marker != 0xc8) {
      take_frame(marker, take_body());
    } else {
      is_unsupported = true;
      return false;
    }
  }
}

std::string_view Segments::take_body() {
  const std::string_view present = rest;
  const auto byte_at = [&](size_t i) {  // Past the end of the file, libjpeg reads end markers.
    return i < present.size() ? present[i] : kEnd[(i - present.size()) % 2];
  };
  const size_t length =
      std::max(static_cast<uint8_t>(byte_at(0)) << 8 | static_cast<uint8_t>(byte_at(1)), 2);
  rest.remove_prefix(std::min(length, present.size()));
  if (length <= present.size()) return present.substr(2, length - 2);
  for (size_t i = 0; i < length; ++i) cut_segment_ += byte_at(i);
  padding = std::string_view(cut_segment_).substr(present.size());
  return std::string_view(cut_segment_).substr(2);
}

void Segments::take_frame(int marker, std::string_view body) {
  constexpr int kLargestSide = 65500;
  const uint8_t* bytes = unsigned_data(body);
  require(components.empty() && body.size() >= 6 && body.size() == 6U + 3 * bytes[5],
          "frame header");
  progressive = (marker & 7) == 2;
  arithmetic = (marker & 8) != 0;
  size = {bytes[1] << 8 | bytes[2], bytes[3] << 8 | bytes[4]};
  if (bytes[0] != 8) fail("Unsupported JPEG data precision " + std::to_string(bytes[0]));
  require(size.area() > 0 && std::max(size.height, size.width) <= kLargestSide, "size");
  require(bytes[5] == 1 || bytes[5] == 3 || bytes[5] == 4, "number of components");
  components.resize(bytes[5]);
  for (Component& component : components) {
    component.id = bytes[6];
    const Size own = component.sampling = {bytes[7] & 15, bytes[7] >> 4};
    require(own.area() > 0 && std::max(own.height, own.width) <= 4, "sampling");
    sampling = {std::max(sampling.height, own.height), std::max(sampling.width, own.width)};
    bytes += 3;
  }
}

void Segments::take_huffman_tables(std::string_view body) {
  while (body.size() > 16) {
    const uint8_t* bytes = unsigned_data(body);
    const size_t kind = bytes[0] >> 4;
    const size_t id = bytes[0] & 15;
    const size_t symbols = std::accumulate(bytes + 1, bytes + 17, size_t{0});
    require(kind <= 1 && id < kTables && symbols <= 256 && 17 + symbols <= body.size(),
            "Huffman table");
    huffman[kind][id] = body.substr(1, 16 + symbols);
    body.remove_prefix(17 + symbols);
  }
  require(body.empty(), "Huffman table");
}

void Segments::take_scan(std::string_view body) {
  const uint8_t* bytes = unsigned_data(body);
  require(!body.empty() && bytes[0] > 0 && body.size() == 4U + 2 * bytes[0], "scan header");
  scan.parts.clear();
  for (int count = *bytes++; count > 0; --count, bytes += 2) {
    // Some encoders give every component the same number.
    auto found = components.begin() + std::min(std::ssize(scan.parts), std::ssize(components));
    while (found != components.end() && found->id != bytes[0]) ++found;
    require(found != components.end() &&
                std::ranges::count(scan.parts, &*found, &Scan::Part::component) == 0,
            "scan header");
    found->was_in_scan = true;
    scan.parts.push_back({&*found, size_t{bytes[1]} >> 4, size_t{bytes[1]} & 15});
  }
  if (!progressive) {  // libjpeg ignores what the header says.
    scan.last = kLastValue;
    return;
  }
  scan.first = bytes[0];
  scan.last = bytes[1];
  scan.earlier_shift = bytes[2] >> 4;
  scan.shift = bytes[2] & 15;
  const bool has_band = scan.first == 0 ? scan.last == 0
                                        : scan.parts.size() == 1 && scan.first <= scan.last &&
                                              scan.last <= kLastValue;
  require(has_band && scan.shift <= 13 &&
              (scan.earlier_shift == 0 || scan.shift == scan.earlier_shift - 1),
          "progression");
  const uint64_t band = (~uint64_t{0} << scan.first) & (~uint64_t{0} >> (kLastValue - scan.last));
  for (const Scan::Part& part : scan.parts) {
    uint64_t& complete = part.component->complete;
    complete = scan.shift == 0 ? complete | band : complete & ~band;
  }
}

// Reads the Huffman codes of one scan, and leaves `segments.rest` inside or after its data.
class ScanWalker {
 public:
  explicit ScanWalker(Segments& segments)
      : segments_(segments), scan_(segments.scan), rest_(segments.rest) {
    for (const Scan::Part& part : scan_.parts) {
      Codes& codes = codes_.emplace_back();
      if (scan_.first == 0 && scan_.earlier_shift == 0) assign(codes.dc, true, part.dc);
      if (scan_.last > 0) assign(codes.ac, false, part.ac);
    }
  }

  // Reads as far as libjpeg does for the first `rows` rows of pixels.
  void walk(int rows) {
    const Size largest = segments_.sampling;
    const Size size = segments_.size;
    // In a scan of one component, each block is an MCU.
    const bool is_lone = scan_.parts.size() == 1;
    const Size scale = is_lone ? scan_.parts[0].component->sampling : Size{1, 1};
    const int across = divide_up(size.width * scale.width, kBlockSide * largest.width);
    const int down = std::min(divide_up(size.height * scale.height, kBlockSide * largest.height),
                              divide_up(rows, kBlockSide * largest.height) * scale.height);
    std::vector<const Codes*> blocks;
    for (size_t i = 0; i < codes_.size(); ++i) {
      blocks.insert(blocks.end(), is_lone ? 1 : scan_.parts[i].component->sampling.area(),
                    &codes_[i]);
    }
    require(blocks.size() <= 10, "sampling");

    const int mcus = across * down;
    const int interval = segments_.restart_interval;
    std::vector<uint64_t>& nonzero = scan_.parts[0].component->nonzero;
    if (scan_.first > 0) nonzero.resize(mcus);
    for (int mcu = 0; mcu < mcus; ++mcu) {
      if (interval > 0 && mcu > 0 && mcu % interval == 0) restart(mcu / interval - 1);
      if (!segments_.progressive) {
        sequential_mcu(blocks);
      } else if (scan_.first == 0) {
        for (const Codes* codes : blocks) {
          take(scan_.earlier_shift == 0 ? symbol(codes->dc).extra : 1);
        }
      } else if (scan_.earlier_shift == 0) {
        first_ac(nonzero[mcu]);
      } else {
        refined_ac(nonzero[mcu]);
      }
    }
  }

 private:
  struct Codes {
    jpeg::Code dc{true};
    jpeg::Code ac{false};
  };

  void assign(jpeg::Code& code, bool dc, size_t id) const {
    require(id < kTables, "scan header");
    const std::string_view table = segments_.huffman[dc ? 0 : 1][id];
    require(table.empty() ? id < 2 && code.assign(standard_table(dc, id)) : code.assign(table),
            "Huffman table");
  }

  // Loads at least 32 bits, unless a marker or the end of the file comes first.
  void fill() {
    while (count_ <= 56 && !at_marker_) {
      size_t length = 1;
      if (rest_.empty() || rest_[0] == '\xff') {
        const size_t next = rest_.find_first_not_of('\xff');
        at_marker_ = next == std::string_view::npos || rest_[next] != 0;
        if (at_marker_) return;
        length = next + 1;
      }
      bits_ |= uint64_t{unsigned_data(rest_)[0]} << (56 - count_);
      count_ += 8;
      rest_.remove_prefix(length);
    }
  }

  uint32_t take(int count) {
    if (count > count_) fill();
    if (count > count_) fail_as_cut();
    const auto value = static_cast<uint32_t>(bits_ >> 1 >> (63 - count));
    bits_ <<= count;
    count_ -= count;
    return value;
  }

  jpeg::Plain symbol(const jpeg::Code& code) {
    constexpr int kBadCodeBits = 17;
    if (count_ < kBadCodeBits) fill();
    const jpeg::Plain found = code.read_plain(bits_);
    take(found.length == 0 ? kBadCodeBits : found.length);
    if (found.length == 0 && !overlooks_bad_codes_) fail_for_code();
    return found;
  }

  void restart(int number) {
    if (take_marker(rest_) != kFirstRestart + number % 8) {
      fail("Corrupt JPEG data: a restart marker is missing");
    }
    bits_ = count_ = 0;
    empty_blocks_ = 0;
    at_marker_ = false;
  }

  void sequential_mcu(const std::vector<const Codes*>& blocks) {
    // libjpeg-turbo has a faster loop for when plenty of bytes remain. It reads a bad code as zero.
    constexpr size_t kPlentyPerBlock = 512;
    overlooks_bad_codes_ =
        segments_.restart_interval == 0 && rest_.size() >= kPlentyPerBlock * blocks.size();
    for (const Codes* codes : blocks) {
      take(symbol(codes->dc).extra);
      for (int k = 1; k <= kLastValue; ++k) {
        const jpeg::Plain ac = symbol(codes->ac);
        if (ac.extra == 0 && ac.zeros != 15) break;
        k += ac.zeros;
        take(ac.extra);
      }
    }
  }

  // True if the symbol starts a run of blocks without further values, of which this is the first.
  bool starts_empty_blocks(jpeg::Plain ac) {
    if (ac.extra != 0 || ac.zeros == 15) return false;
    empty_blocks_ = (1U << ac.zeros) + take(ac.zeros);
    return true;
  }

  void first_ac(uint64_t& nonzero) {
    for (int k = scan_.first; k <= scan_.last && empty_blocks_ == 0; ++k) {
      const jpeg::Plain ac = symbol(codes_[0].ac);
      if (starts_empty_blocks(ac)) break;
      k += ac.zeros;
      take(ac.extra);
      if (ac.extra != 0) nonzero |= uint64_t{1} << std::min(k, kLastValue);
    }
    if (empty_blocks_ > 0) --empty_blocks_;
  }

  // Each value that is not zero has one more bit.
  void refined_ac(uint64_t& nonzero) {
    int k = scan_.first;
    for (; k <= scan_.last && empty_blocks_ == 0; ++k) {
      const jpeg::Plain ac = symbol(codes_[0].ac);
      if (ac.extra > 1) fail_for_code();
      if (starts_empty_blocks(ac)) break;
      take(ac.extra);
      for (int zeros = ac.zeros; k <= scan_.last; ++k) {
        if ((nonzero >> k & 1) != 0) {
          take(1);
        } else if (--zeros < 0) {
          break;
        }
      }
      if (ac.extra != 0) nonzero |= uint64_t{1} << std::min(k, kLastValue);
    }
    if (empty_blocks_ == 0) return;
    --empty_blocks_;
    for (; k <= scan_.last && nonzero >> k != 0; ++k) take(static_cast<int>(nonzero >> k & 1));
  }

  const Segments& segments_;
  const Scan& scan_;
  std::string_view& rest_;
  std::vector<Codes> codes_;  // For each of the scan's components.
  uint64_t bits_ = 0;         // The next bit is the highest.
  int count_ = 0;
  bool at_marker_ = false;
  bool overlooks_bad_codes_ = false;
  uint32_t empty_blocks_ = 0;
};

class CheckedJpeg final : public Decoder {
 public:
  CheckedJpeg(std::string_view bytes, const DecodeOptions& options)
      : bytes_(bytes), options_(options) {}

  // False for a kind of JPEG that libjpeg-turbo 2 lacks.
  bool read_header() {
    constexpr std::string_view kStartMarker = "\xff\xd8";
    if (!bytes_.starts_with(kStartMarker)) return false;
    segments_.rest = bytes_.substr(kStartMarker.size());
    if (!segments_.next_scan()) {
      if (segments_.is_unsupported) return false;
      fail("JPEG datastream contains no image");
    }
    check_size(size().height, size().width, options_);
    ends_properly_ = has_end_marker(segments_.rest);
    if (!ends_properly_) segments_.rest = without_unwritten_tail(segments_.rest);
    has_one_scan_ =
        !segments_.progressive && segments_.scan.parts.size() == segments_.components.size();
    return true;
  }

  Size size() const override { return segments_.size; }
  int orientation() const override {
    return options_.exif_orientation ? jpeg_orientation(bytes_) : 1;
  }
  int max_reduction() const override { return 8; }

  Pixels decode(Rect region, int reduction, Buffer& /*buffer*/) override {
    check(has_one_scan_ && ends_properly_ ? rows_read_for(region, reduction) : size().height);
    throw NeedsPillow();
  }

  PillowJpeg for_pillow() {
    // An end marker would hide a cut from Pillow, so a file gets one only if it is whole.
    if (!ends_properly_) check(size().height);
    do {
      skip_scan(segments_.rest);
    } while (!has_one_scan_ && next_scan());
    const std::string_view rest = segments_.rest;
    const size_t length = rest.data() - bytes_.data() + (has_one_scan_ ? coded_bytes(rest) : 0);
    return {std::string(bytes_.substr(0, length)).append(segments_.padding).append(kEnd), size(),
            static_cast<int>(segments_.components.size()), orientation()};
  }

 private:
  // The bytes that come before the next marker.
  static size_t coded_bytes(std::string_view rest) {
    std::string_view after = rest;
    take_marker(after);
    const std::string_view taken = rest.substr(0, rest.size() - after.size());
    const bool has_marker = taken.size() >= 2 && taken.end()[-2] == '\xff' && taken.back() != 0;
    return taken.size() - (has_marker ? 2 : 0);
  }

  // Chroma that is doubled in height is interpolated from the rows below, except in tiny images.
  int rows_read_for(Rect region, int reduction) const {
    const Size largest = segments_.sampling;
    const bool looks_ahead = std::ranges::any_of(segments_.components, [&](const Component& c) {
      const bool doubles_width = 2 * c.sampling.width == largest.width;
      return 2 * c.sampling.height == largest.height &&
             (doubles_width ? reduction == 1 && size().width > 4
                            : c.sampling.width == largest.width && reduction < 8);
    });
    return (region.bottom() + (looks_ahead ? largest.height : 0)) * reduction;
  }

  bool next_scan() {
    if (!segments_.next_scan()) {
      if (segments_.is_unsupported) fail("it has an unexpected marker");
      return false;
    }
    if (++scans_ <= limits::kJpegScans) return true;
    fail("it is over the limit of " + std::to_string(limits::kJpegScans) + " progressive scans");
  }

  void check(int rows) {
    do {
      if (!segments_.arithmetic) ScanWalker(segments_).walk(rows);
    } while (!has_one_scan_ && next_scan());
    const bool has_all_scans = std::ranges::all_of(segments_.components, [&](const Component& c) {
      return segments_.progressive ? c.complete == ~uint64_t{0} : c.was_in_scan;
    });
    if (!ends_properly_ && (segments_.arithmetic || !has_all_scans)) fail_as_cut();
  }

  std::string_view bytes_;
  const DecodeOptions& options_;
  Segments segments_;
  bool ends_properly_ = false;
  bool has_one_scan_ = false;
  int scans_ = 1;
};

}  // namespace

std::unique_ptr<Decoder> open_checked_jpeg(std::string_view bytes, const DecodeOptions& options) {
  auto decoder = std::make_unique<CheckedJpeg>(bytes, options);
  if (!decoder->read_header()) return nullptr;
  return decoder;
}

std::optional<PillowJpeg> jpeg_for_pillow(std::string_view bytes, const DecodeOptions& options) {
  CheckedJpeg jpeg(bytes, options);
  if (!jpeg.read_header()) return std::nullopt;
  return jpeg.for_pillow();
}

}  // namespace pyshard::image
