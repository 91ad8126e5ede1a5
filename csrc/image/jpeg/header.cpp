#include "image/jpeg/header.h"

#include <numeric>

namespace pyshard::image::jpeg {
namespace {

using namespace std::string_view_literals;

constexpr int kLargestSide = 65500;  // libjpeg's limit.

int two_bytes(const uint8_t* at) { return at[0] << 8 | at[1]; }

}  // namespace

std::optional<ScanHeader> HeaderReader::next_scan(std::string_view& rest) {
  constexpr uint8_t kStartOfScan = 0xda;
  while (rest.size() >= 4 && rest[0] == '\xff') {
    const uint8_t marker = unsigned_data(rest)[1];
    const size_t length = two_bytes(unsigned_data(rest) + 2);
    if (length < 2 || length + 2 > rest.size()) break;
    const std::string_view body = rest.substr(4, length - 2);
    rest.remove_prefix(length + 2);
    if (marker == kStartOfScan) return take_scan(body);
    if (!take(marker, body)) break;
  }
  return std::nullopt;
}

bool HeaderReader::take(uint8_t marker, std::string_view body) {
  if (marker >= 0xc0 && marker <= 0xc2) {
    frame_.progressive = marker == 0xc2;
    return take_frame(body);
  }
  if (marker == 0xc4) return take_huffman_tables(body);
  if (marker == 0xdb) return !has_scans_ && take_quantisation_tables(body);
  if (marker == 0xdd && body.size() == 2) {
    restart_interval_ = two_bytes(unsigned_data(body));
    return true;
  }
  if (marker == 0xe0 && body.size() >= 14 && body.starts_with("JFIF\0"sv)) jfif_ = true;
  if (marker == 0xee && body.size() >= 12 && body.starts_with("Adobe")) transform_ = body[11];
  return (marker & 0xf0) == 0xe0 || marker == 0xfe;
}

std::optional<ScanHeader> HeaderReader::take_scan(std::string_view body) {
  const uint8_t* bytes = unsigned_data(body);
  const int all = frame_.component_count;
  if (body.empty() || bytes[0] == 0 || bytes[0] > all || std::ssize(body) != 4 + 2 * bytes[0] ||
      (all == 3 && !is_ycbcr())) {
    return std::nullopt;
  }
  for (int c = 0; c < all; ++c) {
    frame_.components[c].quantisation = quantisation_[quantisation_ids_[c]];
    if (frame_.components[c].quantisation.empty()) return std::nullopt;
  }
  has_scans_ = true;

  ScanHeader scan;
  scan.count = *bytes++;
  for (int i = 0, c = 0; i < scan.count; ++i, ++c, bytes += 2) {
    while (c < all && ids_[c] != bytes[0]) ++c;
    const size_t dc = bytes[1] >> 4;
    const size_t ac = bytes[1] & 15;
    if (c == all || dc >= kTableIds || ac >= kTableIds) return std::nullopt;
    scan.components[i] = c;
    scan.tables[i] = {frame_.components[c].quantisation, huffman_[0][dc], huffman_[1][ac]};
  }
  scan.first = bytes[0];
  scan.last = bytes[1];
  scan.earlier_shift = bytes[2] >> 4;
  scan.shift = bytes[2] & 15;
  scan.restart_interval = restart_interval_;
  return scan;
}

bool HeaderReader::take_frame(std::string_view body) {
  const uint8_t* bytes = unsigned_data(body);
  if (frame_.component_count != 0 || body.size() < 6 || bytes[0] != 8) return false;
  const size_t count = bytes[5];
  if ((count != 1 && count != 3) || body.size() != 6 + 3 * count) return false;
  const Size size{two_bytes(bytes + 1), two_bytes(bytes + 3)};
  if (size.area() == 0 || std::max(size.height, size.width) > kLargestSide) return false;
  for (size_t c = 0; c < count; ++c) {
    ids_[c] = bytes[6 + 3 * c];
    quantisation_ids_[c] = bytes[8 + 3 * c];
    if (quantisation_ids_[c] >= kTableIds || (c > 0 && bytes[7 + 3 * c] != 0x11)) return false;
  }
  if (count == 3 && (ids_[0] == ids_[1] || ids_[0] == ids_[2] || ids_[1] == ids_[2])) return false;
  const uint8_t sampling = bytes[7];
  if (sampling != 0x11 && sampling != 0x21 && sampling != 0x22) return false;

  // A lone component's blocks come one by one, whatever its sampling.
  const Size luma = count == 1 ? Size{1, 1} : Size{sampling & 15, sampling >> 4};
  frame_.size = size;
  frame_.component_count = static_cast<int>(count);
  frame_.luma = luma;
  frame_.rows_together = (sampling & 15) / luma.height;
  frame_.mcus = {divide_up(size.height, kBlockSide * luma.height),
                 divide_up(size.width, kBlockSide * luma.width)};
  return true;
}

bool HeaderReader::take_huffman_tables(std::string_view body) {
  while (body.size() > 16) {
    const uint8_t* bytes = unsigned_data(body);
    const size_t kind = bytes[0] >> 4;
    const size_t id = bytes[0] & 15;
    const size_t symbols = std::accumulate(bytes + 1, bytes + 17, size_t{0});
    if (kind > 1 || id >= kTableIds || symbols > 256 || body.size() < 17 + symbols) return false;
    huffman_[kind][id] = body.substr(1, 16 + symbols);
    body.remove_prefix(17 + symbols);
  }
  return body.empty();
}

bool HeaderReader::take_quantisation_tables(std::string_view body) {
  for (; body.size() > kBlockValues; body.remove_prefix(1 + kBlockValues)) {
    const auto id = static_cast<uint8_t>(body[0]);  // Larger for a table of 16-bit values.
    if (id >= kTableIds) return false;
    quantisation_[id] = body.substr(1, kBlockValues);
  }
  return body.empty();
}

bool HeaderReader::is_ycbcr() const {
  if (jfif_) return true;
  return transform_ ? *transform_ == 1 : ids_[0] != 'R';
}

std::optional<Frame> read_frame(std::string_view jpeg) {
  if (!jpeg.starts_with(kStartOfImage)) return std::nullopt;
  std::string_view rest = jpeg.substr(kStartOfImage.size());
  HeaderReader reader;
  const auto scan = reader.next_scan(rest);
  if (!scan) return std::nullopt;
  Frame frame = reader.frame();
  frame.file = jpeg;
  frame.scan = rest;
  if (frame.progressive) return frame;

  if (scan->count != frame.component_count || scan->first != 0 || scan->last != kBlockValues - 1 ||
      scan->earlier_shift != 0 || scan->shift != 0) {
    return std::nullopt;
  }
  for (int c = 0; c < scan->count; ++c) {
    if (scan->tables[c].dc.empty() || scan->tables[c].ac.empty()) return std::nullopt;
  }
  frame.components = scan->tables;
  frame.restart_interval = scan->restart_interval;
  return frame;
}

}  // namespace pyshard::image::jpeg
