// Finds where blocks start without decoding them, for images that have no seek table.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "image/jpeg/lanes.h"
#include "image/jpeg/points.h"

namespace pyshard::image::jpeg {

// One thread reuses it from image to image.
class Survey {
 public:
  // Skips through the first `rows` of MCUs. False if any of their blocks is bad or missing.
  bool run(const Frame& frame, const Bits& bits, Codebook& codebook, int rows);
  // After that: fills in points of those rows, which are in the scan's order.
  void locate(Points& points) const;
  void trim();

 private:
  // A lane, and all that it has noted.
  struct Walker {
    SkipLane lane;
    Buffer notes;

    void start(size_t position, size_t block, size_t stop);
    std::span<const uint32_t> ends() const;
  };

  template <size_t kLumaBlocks, size_t kChromaBlocks>
  void locate(Points& points) const;
  bool follow_restarts(size_t blocks);
  bool speculate(size_t blocks);
  void walk_together(size_t stretch);
  bool join(const Walker& next);
  bool walk_on();
  void append(std::span<const uint32_t> ends);

  const Frame* frame_ = nullptr;
  const Bits* bits_ = nullptr;
  Codebook* codebook_ = nullptr;
  std::array<Walker, kSkipLanes> walkers_;
  Walker lone_;
  std::vector<uint32_t> starts_;  // Of each block, and then the end of the last one.
};

}  // namespace pyshard::image::jpeg
