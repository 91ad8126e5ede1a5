#pragma once

#include <cstdint>
#include <vector>

#include "base/bytes.h"
#include "image/jpeg/frame.h"

namespace pyshard::image::jpeg {

// A scan's coded bits, without stuffed bytes and restart markers, so that reading can start at any
// position and needs no checks. Ones follow them. No Huffman code is all ones, so a reader that
// starts inside and stops at a bad code stays in bounds.
class Bits {
 public:
  static constexpr int kPeeked = 57;

  // False unless the scan has the markers that the frame promises, and then the end of the image.
  bool unstuff(const Frame& frame);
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
