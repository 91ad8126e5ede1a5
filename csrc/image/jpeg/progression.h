// All scans of a progressive JPEG, read side by side. So only one row of MCUs is ever in memory,
// and each scan stops at the crop's lower edge.
#pragma once

#include <vector>

#include "image/jpeg/scan.h"

namespace pyshard::image::jpeg {

// One thread reuses it from image to image.
class Progression {
 public:
  // False unless the scans bring each value to its last bit, in a regular order, and the image then
  // ends. `bits` has been reset.
  bool open(const Frame& frame, Bits& bits, const Kernels& kernels);
  // Goes on to `row`, and returns the values of its MCUs in [left, right). Null if the data is bad.
  int16_t* decode(int row, int left, int right);

 private:
  const Frame* frame_ = nullptr;
  const Bits* bits_ = nullptr;
  std::vector<Scan> scans_;  // It only grows.
  size_t count_ = 0;
  int next_row_ = 0;
  Buffer values_;
  std::vector<uint64_t> nonzero_;
};

}  // namespace pyshard::image::jpeg
