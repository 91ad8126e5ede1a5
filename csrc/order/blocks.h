// A shuffle that keeps neighbouring samples close in time, for storage that favours large reads.
#pragma once

#include <cstdint>

namespace pyshard::order {

// All are at least 1.
struct Blocks {
  int64_t run;     // In samples.
  int64_t window;  // In runs.
  int64_t lanes;
};

// Bijections of [0, size), one for each seed, computed for one position at a time:
//
// 1. The samples are rotated, so that runs begin elsewhere for each seed.
// 2. The full runs are permuted and joined. A short one stays last.
// 3. That sequence is cut into lanes, of which the first `size % lanes` have one more sample.
// 4. Each lane is shuffled within windows of `run * window` samples.
// 5. The lanes take turns.
//
// Positions must be below the size.
class BlockShuffle {
 public:
  BlockShuffle(uint64_t size, const Blocks& blocks);

  uint64_t sample_at(uint64_t position, uint64_t seed) const;
  // Counted from the start of the position's lane.
  uint64_t window_at(uint64_t position) const { return position / lanes_ / window_samples_; }
  // Of the longest lane. The size must not be 0.
  uint64_t windows() const { return window_at(size_ - 1) + 1; }

 private:
  uint64_t size_;
  uint64_t run_;
  uint64_t lanes_;
  uint64_t window_samples_;
};

}  // namespace pyshard::order
