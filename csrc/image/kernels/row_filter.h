// A horizontal filter, laid out for byte shuffles that reach over 16 pixels of one channel.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/bytes.h"
#include "image/ops/filter.h"

namespace pyshard::image {

// One thread reuses it from image to image.
class RowFilter {
 public:
  static constexpr int kOutputs = 8;  // Of a group.
  static constexpr int kMostPairs = 8;

  // Two neighbouring 16-bit numbers for each of a group's outputs.
  using Pairs = std::array<uint32_t, kOutputs>;

  // Each half of the outputs takes four taps at a time from a window of its own.
  struct Group {
    Pairs picks;                // The shuffle that widens the first two taps.
    std::array<int, 2> firsts;  // Where the windows start.
    int pairs;                  // Of taps.
    const Pairs* weights;       // For each pair, the high halves and then the low ones.
  };

  // False if the filter's steps are too wide, or it has too many taps.
  bool assign(const Filter& filter);
  // The last one is filled up with copies of the last output.
  std::span<const Group> groups() const { return groups_; }
  void trim();

 private:
  std::span<Group> groups_;
  Buffer group_memory_;
  Buffer weight_memory_;
};

}  // namespace pyshard::image
