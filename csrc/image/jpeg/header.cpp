#include "image/jpeg/frame.h"

#include <numeric>

namespace pyshard::image::jpeg {
namespace {

using namespace std::string_view_literals;

constexpr int kLargestSide = 65500;  // libjpeg's limit.
constexpr size_t kTableIds = 4;

int two_bytes(const uint8_t* at) { return at[0] << 8 | at[1]; }

// Each method takes a segment's body, and returns whether the fast path can go on.
class HeaderReader {
 public:
  bool take(uint8_t marker, std::string_view body) {
    if (marker == 0xc0 || marker == 0xc1) return take_frame(body);
    if (marker == 0xc4) return take_huffman_tables(body);
    if (marker == 0xdb) return take_quantisation_tables(body);
    if (marker == 0xdd && body.size() == 2) {
      frame_.restart_interval = two_bytes(unsigned_data(body));
      return true;
    }
    if (marker == 0xe0 && body.size() >= 14 && body.starts_with("JFIF\0"sv)) jfif_ = true;
    if (marker == 0xee && body.size() >= 12 && body.starts_with("Adobe")) transform_ = body[11];
    return (marker & 0xf0) == 0xe0 || marker == 0xfe;
  }

  std::optional<Frame> finish(std::string_view body, std::string_view scan) {
    const size_t count = frame_.component_count;
    const uint8_t* bytes = unsigned_data(body);
    if (count == 0 || body.size() != 4 + 2 * count || bytes[0] != count) return std::nullopt;
    if (!body.ends_with("\0\x3f\0"sv) || (count == 3 && !is_ycbcr())) return std::nullopt;
    for (size_t c = 0; c < count; ++c) {
      const size_t dc = bytes[2 + 2 * c] >> 4;
      const size_t ac = bytes[2 + 2 * c] & 15;
      if (bytes[1 + 2 * c] != ids_[c] || dc >= kTableIds || ac >= kTableIds) return std::nullopt;
      const Component component{quantisation_[quantisation_ids_[c]], huffman_[0][dc],
                                huffman_[1][ac]};
      if (component.quantisation.empty() || component.dc.empty() || component.ac.empty()) {
        return std::nullopt;
      }
      frame_.components[c] = component;
    }
    frame_.scan = scan;
    return frame_;
  }

 private:
  bool take_frame(std::string_view body) {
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
    if (count == 3 && (ids_[0] == ids_[1] || ids_[0] == ids_[2] || ids_[1] == ids_[2]))
      return false;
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

  bool take_huffman_tables(std::string_view body) {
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

  bool take_quantisation_tables(std::string_view body) {
    for (; body.size() > kBlockValues; body.remove_prefix(1 + kBlockValues)) {
      const auto id = static_cast<uint8_t>(body[0]);  // Larger for a table of 16-bit values.
      if (id >= kTableIds) return false;
      quantisation_[id] = body.substr(1, kBlockValues);
    }
    return body.empty();
  }

  bool is_ycbcr() const {
    if (jfif_) return true;
    return transform_ ? *transform_ == 1 : ids_[0] != 'R';
  }

  Frame frame_;
  std::array<uint8_t, kMostComponents> ids_{};
  std::array<uint8_t, kMostComponents> quantisation_ids_{};
  std::array<std::string_view, kTableIds> quantisation_;
  std::array<std::array<std::string_view, kTableIds>, 2> huffman_;  // DC, then AC.
  bool jfif_ = false;
  std::optional<char> transform_;  // Adobe's name for the colour space.
};

}  // namespace

std::optional<Frame> read_frame(std::string_view jpeg) {
  constexpr uint8_t kStartOfScan = 0xda;
  if (!jpeg.starts_with("\xff\xd8")) return std::nullopt;
  jpeg.remove_prefix(2);
  HeaderReader reader;
  while (jpeg.size() >= 4 && jpeg[0] == '\xff') {
    const uint8_t marker = unsigned_data(jpeg)[1];
    const size_t length = two_bytes(unsigned_data(jpeg) + 2);
    if (length < 2 || length + 2 > jpeg.size()) break;
    const std::string_view body = jpeg.substr(4, length - 2);
    jpeg.remove_prefix(length + 2);
    if (marker == kStartOfScan) return reader.finish(body, jpeg);
    if (!reader.take(marker, body)) break;
  }
  return std::nullopt;
}

}  // namespace pyshard::image::jpeg
