// Reads the segments before a JPEG's first scan, and those between its scans.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "image/jpeg/frame.h"

namespace pyshard::image::jpeg {

inline constexpr std::string_view kStartOfImage = "\xff\xd8";
inline constexpr std::string_view kEndOfImage = "\xff\xd9";

struct ScanHeader {
  int count = 0;  // Of its components, which are in the frame's order.
  std::array<int, kMostComponents> components{};
  std::array<Component, kMostComponents> tables;  // Of those. One that the file lacks is empty.
  int first = 0;                                  // Its band of values, in zigzag order.
  int last = 0;
  int earlier_shift = 0;  // The low bits that the last scan of that band left out.
  int shift = 0;          // Those that this one does.
  int restart_interval = 0;
};

class HeaderReader {
 public:
  // Takes segments from `rest`, up to a scan's first coded byte. Nothing if the fast path can't go
  // on.
  std::optional<ScanHeader> next_scan(std::string_view& rest);
  // What the frame's own segment says.
  const Frame& frame() const { return frame_; }

 private:
  static constexpr size_t kTableIds = 4;

  // Each takes a segment's body, and returns whether the fast path can go on.
  bool take(uint8_t marker, std::string_view body);
  bool take_frame(std::string_view body);
  bool take_huffman_tables(std::string_view body);
  bool take_quantisation_tables(std::string_view body);
  std::optional<ScanHeader> take_scan(std::string_view body);
  bool is_ycbcr() const;

  Frame frame_;
  std::array<uint8_t, kMostComponents> ids_{};
  std::array<uint8_t, kMostComponents> quantisation_ids_{};
  std::array<std::string_view, kTableIds> quantisation_;
  std::array<std::array<std::string_view, kTableIds>, 2> huffman_;  // DC, then AC.
  int restart_interval_ = 0;
  bool has_scans_ = false;
  bool jfif_ = false;
  std::optional<char> transform_;  // Adobe's name for the colour space.
};

}  // namespace pyshard::image::jpeg
