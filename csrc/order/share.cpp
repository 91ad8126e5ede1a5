#include "order/share.h"

#include <algorithm>
#include <stdexcept>

#include "base/hash.h"
#include "order/permutation.h"

namespace pyshard::order {
namespace {

// They keep the shuffle's seeds apart from the augmentation's.
constexpr uint64_t kShuffleStream = 1;
constexpr uint64_t kDrawStream = 2;

}  // namespace

uint64_t draw_seed(uint64_t seed, uint64_t epoch, uint64_t position) {
  return combine(kDrawStream, seed, epoch, position);
}

Share::Share(const Settings& settings, uint64_t epoch, int64_t consumed)
    : settings_(settings), epoch_(epoch), consumed_(consumed) {
  const auto& s = settings_;
  if (s.batch_size < 1 || s.rank < 0 || s.rank >= s.world_size || consumed < 0 ||
      consumed > s.epoch_size || (s.dataset_size < 1 && s.epoch_size > 0)) {
    throw std::invalid_argument("the order's settings contradict each other");
  }
  if (s.blocks) blocks_.emplace(s.dataset_size, *s.blocks);
  const int64_t remaining = s.epoch_size - consumed;
  samples_ = s.drop_last ? remaining / s.world_size / s.batch_size * s.batch_size
                         : (remaining + s.world_size - 1) / s.world_size;
}

std::vector<Pick> Share::picks(int64_t first, int64_t count) const {
  const auto& s = settings_;
  std::vector<Pick> picks;
  for (int64_t i = first; i < std::min(first + count, samples_); ++i) {
    const auto [position, round, in_round] = locate(i);
    const uint64_t seed = combine(kShuffleStream, s.seed, round);
    uint64_t sample = in_round;
    if (blocks_) {
      sample = blocks_->sample_at(in_round, seed);
    } else if (s.shuffle) {
      sample = Permutation(s.dataset_size, seed)(in_round);
    }
    picks.push_back({static_cast<int64_t>(sample), position, draw_seed(s.seed, epoch_, position),
                     position < s.epoch_size});
  }
  return picks;
}

std::vector<int64_t> Share::windows(int64_t first, int64_t count) const {
  std::vector<int64_t> windows;
  for (int64_t i = first; i < std::min(first + count, samples_); ++i) {
    const Location at = locate(i);
    const uint64_t window =
        blocks_ ? at.round * blocks_->windows() + blocks_->window_at(at.in_round) : 0;
    windows.push_back(static_cast<int64_t>(window & INT64_MAX));
  }
  return windows;
}

int64_t Share::consumed_after(int64_t taken) const {
  return std::min(consumed_ + taken * settings_.world_size, settings_.epoch_size);
}

Share::Location Share::locate(int64_t taken) const {
  const auto& s = settings_;
  const int64_t position = consumed_ + s.rank + taken * s.world_size;
  const __uint128_t in_chain = __uint128_t{epoch_} * s.epoch_size + position % s.epoch_size;
  return {position, static_cast<uint64_t>(in_chain / s.dataset_size),
          static_cast<uint64_t>(in_chain % s.dataset_size)};
}

}  // namespace pyshard::order
