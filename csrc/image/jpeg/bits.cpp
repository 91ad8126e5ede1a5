#include "image/jpeg/bits.h"

#include <cstring>

namespace pyshard::image::jpeg {

namespace {
constexpr size_t kPadding = 64;
}

bool Bits::reset(const Frame& frame) {
  constexpr size_t kMostBytes = size_t{1} << 28;  // Positions have 32 bits.
  if (frame.scan.size() > kMostBytes) return false;
  buffer_.reserve(frame.scan.size() + kPadding);
  bounds_.assign(1, 0);
  return true;
}

bool Bits::append(std::string_view& rest, int64_t mcus, int restart_interval,
                  const Kernels& kernels) {
  constexpr uint8_t kFirstRestart = 0xd0;
  const int64_t restarts = restart_interval == 0 ? 0 : (mcus - 1) / restart_interval;
  uint8_t* out = buffer_.data() + size() / 8;
  for (int64_t restart = 0;; ++restart) {
    out = kernels.unstuff(rest, out);
    if (rest.size() < 2) return false;
    bounds_.push_back(static_cast<uint32_t>(out - buffer_.data()) * 8);
    if (restart == restarts) break;
    if (unsigned_data(rest)[1] != kFirstRestart + restart % 8) return false;
    rest.remove_prefix(2);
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
