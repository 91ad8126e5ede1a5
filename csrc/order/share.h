// Which samples a rank takes, and in what order: a pure function of the settings.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "order/blocks.h"
#include "order/mixture.h"

namespace pyshard::order {

struct Settings {
  int64_t dataset_size;
  int64_t epoch_size;  // Over all ranks. Epoch e is a stretch of an endless chain of permutations.
  bool shuffle;
  uint64_t seed;
  bool drop_last;
  int64_t batch_size;  // On each rank.
  int64_t rank;
  int64_t world_size;
  std::optional<Blocks> blocks = std::nullopt;  // In place of the global shuffle.
  // For a mix. Its samples are numbered through the sources, and each source has its own chain.
  std::vector<Source> sources = {};
  // For each source, the running sums of its samples' weights, or nothing if all are equal. A round
  // of a weighted source has as many places as the source has turns in an epoch.
  std::vector<std::span<const int64_t>> sample_weights = {};
  int64_t repeats = 1;  // The consecutive positions that make one turn, and hold one sample.
  bool version_1_weights = false;  // See weighted_sample_v1.
};

struct Pick {
  int64_t sample;
  int64_t position;
  uint64_t draw_seed;
  bool valid;  // False for padding.
};

// The seed of all of a sample's augmentation.
uint64_t draw_seed(uint64_t seed, uint64_t epoch, uint64_t position);

// One rank's part of what remains of an epoch after `consumed` positions.
class Share {
 public:
  Share(const Settings& settings, uint64_t epoch, int64_t consumed);

  // Both are equal on all ranks.
  int64_t samples() const { return samples_; }
  int64_t steps() const { return (samples_ + settings_.batch_size - 1) / settings_.batch_size; }

  // Up to `count` of this rank's samples, from its `first`.
  std::vector<Pick> picks(int64_t first, int64_t count) const;
  // For the same samples, a number that names their round and their window, whatever the lane.
  // Neighbouring windows have different numbers. Without blocks, all are 0.
  // In a mix, each source has its own rounds and windows.
  std::vector<int64_t> windows(int64_t first, int64_t count) const;
  // The positions that all ranks have consumed once each has taken `taken` samples.
  int64_t consumed_after(int64_t taken) const;

 private:
  struct Location {
    int64_t position;  // In the epoch. Padding lies past its end.
    size_t source;
    uint64_t round;  // Which permutation of the chain.
    uint64_t in_round;
  };

  struct Chain {
    int64_t first_sample;
    int64_t size;  // The places in a round.
    std::span<const int64_t> weights;
    std::optional<BlockShuffle> blocks;
  };

  // The window of a mix's turns that was needed last.
  struct Window {
    __uint128_t first = 0;
    std::vector<Turn> turns;
  };

  Location locate(int64_t taken, Window& window) const;
  Turn turn_at(__uint128_t in_chain, Window& window) const;

  Settings settings_;
  std::vector<Chain> chains_;  // One for each source.
  int64_t turns_ = 0;          // In an epoch.
  uint64_t epoch_;
  int64_t consumed_;
  int64_t samples_;
};

}  // namespace pyshard::order
