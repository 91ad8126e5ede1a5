#include "image/jpeg/bits.h"

#include <cstring>

namespace pyshard::image::jpeg {

bool Bits::unstuff(const Frame& frame) {
  constexpr size_t kMostBytes = size_t{1} << 28;  // Positions have 32 bits.
  constexpr size_t kPadding = 32;
  constexpr uint8_t kFirstRestart = 0xd0;
  constexpr uint8_t kEndOfImage = 0xd9;
  std::string_view rest = frame.scan;
  if (rest.size() > kMostBytes) return false;
  const int64_t intervals =
      frame.restart_interval == 0 ? 1 : (frame.mcus.area() - 1) / frame.restart_interval + 1;

  uint8_t* const first = buffer_.reserve(rest.size() + kPadding);
  uint8_t* out = first;
  bounds_.assign(1, 0);
  while (true) {
    const size_t plain = rest.find('\xff');
    if (plain == std::string_view::npos || plain + 1 == rest.size()) return false;
    std::memcpy(out, rest.data(), plain + 1);
    const auto marker = static_cast<uint8_t>(rest[plain + 1]);
    rest.remove_prefix(plain + 2);
    out += plain;
    if (marker == 0) {
      ++out;
      continue;
    }
    const bool last = std::ssize(bounds_) == intervals;
    if (marker != (last ? kEndOfImage : kFirstRestart + (bounds_.size() - 1) % 8)) return false;
    bounds_.push_back(static_cast<uint32_t>(out - first) * 8);
    if (last) break;
  }
  std::memset(out, 0xff, kPadding);
  return true;
}

void Bits::trim() {
  constexpr size_t kKeptIntervals = size_t{1} << 16;
  buffer_.trim();
  if (bounds_.capacity() > kKeptIntervals) bounds_ = std::vector<uint32_t>();
}

}  // namespace pyshard::image::jpeg
