#pragma once

#include <cstdint>
#include <vector>

#include "base/bytes.h"
#include "image/jpeg/frame.h"
#include "image/kernels/kernels.h"

namespace pyshard::image::jpeg {

// The coded bits of an image's scans, without stuffed bytes and restart markers, so that reading
// can start at any position and needs no checks. Ones follow them. No Huffman code is all ones, so
// a reader that starts inside and stops at a bad code stays in bounds.
class Bits {
 public:
  static constexpr int kPeeked = 57;

  // Forgets all, and makes room for the frame's scans. False if they are too long.
  bool reset(const Frame& frame);
  // Takes a scan from `rest`, up to the marker that follows it. False unless it has the restart
  // markers that its count of MCUs asks for.
  bool append(std::string_view& rest, int64_t mcus, int restart_interval, const Kernels& kernels);
  void trim();

  const uint8_t* data() const { return buffer_.data(); }
  uint32_t size() const { return bounds_.back(); }
  // Where each restart interval starts, and then size(). A scan without restarts is one interval.
  const std::vector<uint32_t>& bounds() const { return bounds_; }

  // At least kPeeked bits, the first in the highest place.
  static uint64_t peek(const uint8_t* data, size_t position) {
    return __builtin_bswap64(load<uint64_t>(data + position / 8)) << position % 8;
  }

 private:
  Buffer buffer_;
  std::vector<uint32_t> bounds_;
};

}  // namespace pyshard::image::jpeg
