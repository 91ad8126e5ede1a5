#include "order/blocks.h"

#include <algorithm>
#include <stdexcept>

#include "base/hash.h"
#include "order/permutation.h"

namespace pyshard::order {
namespace {

constexpr uint64_t kRotationStream = 1;
constexpr uint64_t kRunStream = 2;
constexpr uint64_t kWindowStream = 3;

}  // namespace

BlockShuffle::BlockShuffle(uint64_t size, const Blocks& blocks)
    : size_(size), run_(blocks.run), lanes_(blocks.lanes) {
  if (blocks.run < 1 || blocks.window < 1 || blocks.lanes < 1) {
    throw std::invalid_argument("run, window and lanes must be at least 1");
  }
  const __uint128_t samples = __uint128_t{run_} * static_cast<uint64_t>(blocks.window);
  window_samples_ = static_cast<uint64_t>(std::min<__uint128_t>(samples, UINT64_MAX));
}

uint64_t BlockShuffle::sample_at(uint64_t position, uint64_t seed) const {
  const uint64_t lane = position % lanes_;
  const uint64_t longer_lanes = size_ % lanes_;
  const uint64_t lane_start = lane * (size_ / lanes_) + std::min(lane, longer_lanes);
  const uint64_t lane_size = size_ / lanes_ + (lane < longer_lanes ? 1 : 0);

  const uint64_t window = window_at(position);
  const uint64_t window_start = window * window_samples_;
  const Permutation within_window(std::min(window_samples_, lane_size - window_start),
                                  combine(kWindowStream, seed, lane, window));
  uint64_t place = lane_start + window_start + within_window(position / lanes_ - window_start);

  if (const uint64_t full_runs = size_ / run_; place / run_ < full_runs) {
    place = Permutation(full_runs, combine(kRunStream, seed))(place / run_) * run_ + place % run_;
  }
  return (place + combine(kRotationStream, seed) % size_) % size_;
}

}  // namespace pyshard::order
