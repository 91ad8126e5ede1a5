// The two inner loops. Reading a Huffman stream is one long chain of dependent loads, which leaves
// most of a core idle. So each loop reads at several places, its lanes, in turns.
#pragma once

#include <cstdint>
#include <span>

#include "image/jpeg/bits.h"
#include "image/jpeg/codebook.h"

namespace pyshard::image::jpeg {

// A run is what a DecodeLane is given at a time. Long ones leave the loop less often, and short
// ones keep their values in the nearest cache. Late stores (see LateStore), more lanes and long
// runs are known to pay only on x86-64.
#ifdef __x86_64__
inline constexpr bool kStoresLate = true;
inline constexpr size_t kSkipLanes = 5;
inline constexpr size_t kDecodeLanes = 4;
inline constexpr int kBlocksPerRun = 256;
#else
inline constexpr bool kStoresLate = false;
inline constexpr size_t kSkipLanes = 4;
inline constexpr size_t kDecodeLanes = 3;
inline constexpr int kBlocksPerRun = 64;
#endif

// Notes the position at which each block ends, until it reaches `stop`.
struct SkipLane {
  size_t position;
  size_t state;
  uint32_t* out;
  size_t stop;  // A bad code makes it 0.

  bool done() const { return position >= stop; }
};

// Stores the values that are not zero, with each DC as a difference, until `out` reaches `stop`.
// It may spoil the value there.
struct DecodeLane {
  size_t position;
  size_t state;
  int16_t* out;   // The current block.
  int16_t* stop;  // A bad code makes it null.

  bool done() const {
    return reinterpret_cast<uintptr_t>(out) >= reinterpret_cast<uintptr_t>(stop);
  }
};

// Each takes from one lane to its most, and returns as soon as any is done.
void advance(std::span<SkipLane* const> lanes, const Bits& bits, Codebook& codebook);
void advance(std::span<DecodeLane* const> lanes, const Bits& bits, Codebook& codebook);

}  // namespace pyshard::image::jpeg
