#include "order/share.h"

#include <algorithm>
#include <stdexcept>

#include "base/hash.h"
#include "order/permutation.h"
#include "order/weights.h"

namespace pyshard::order {
namespace {

// They keep the shuffle's seeds apart from the augmentation's.
constexpr uint64_t kShuffleStream = 1;
constexpr uint64_t kDrawStream = 2;
constexpr uint64_t kTurnStream = 3;
constexpr uint64_t kSourceStream = 4;
constexpr uint64_t kCombStream = 5;

// Turns in a window of a mix. With blocks, a turn is a sample for every lane.
constexpr uint64_t kTurnsInWindow = 1024;
constexpr uint64_t kTurnsInWindowOfBlocks = 64;

bool add_up(const std::vector<Source>& sources, int64_t dataset_size) {
  __int128_t size = 0;
  __int128_t weight = 0;
  for (const Source& source : sources) {
    if (source.size < 1 || source.weight < 1) return false;
    size += source.size;
    weight += source.weight;
  }
  return sources.empty() || (size == dataset_size && weight <= int64_t{1} << 62);
}

}  // namespace

uint64_t draw_seed(uint64_t seed, uint64_t epoch, uint64_t position) {
  return combine(kDrawStream, seed, epoch, position);
}

Share::Share(const Settings& settings, uint64_t epoch, int64_t consumed)
    : settings_(settings), epoch_(epoch), consumed_(consumed) {
  const auto& s = settings_;
  if (s.batch_size < 1 || s.rank < 0 || s.rank >= s.world_size || consumed < 0 ||
      consumed > s.epoch_size || (s.dataset_size < 1 && s.epoch_size > 0) || s.repeats < 1 ||
      !add_up(s.sources, s.dataset_size)) {
    throw std::invalid_argument("the order's settings contradict each other");
  }
  turns_ = s.epoch_size / s.repeats + (s.epoch_size % s.repeats > 0 ? 1 : 0);
  const auto sources = s.sources.empty() ? std::vector{Source{s.dataset_size, 1}} : s.sources;
  int64_t all_weights = 0;
  for (const Source& source : sources) all_weights += source.weight;
  int64_t first_sample = 0;
  for (const Source& source : sources) {
    Chain chain{first_sample, source.size, {}, std::nullopt};
    if (chains_.size() < s.sample_weights.size()) chain.weights = s.sample_weights[chains_.size()];
    if (!chain.weights.empty()) {
      if (std::ssize(chain.weights) != source.size || chain.weights.back() < 1) {
        throw std::invalid_argument("the weights do not fit the samples");
      }
      const int64_t parts = std::max<int64_t>(all_weights, 1);
      const __int128_t turns = (__int128_t{turns_} * source.weight + parts / 2) / parts;
      chain.size = std::max<int64_t>(static_cast<int64_t>(turns), 1);
    }
    if (s.blocks) chain.blocks.emplace(chain.size, *s.blocks);
    chains_.push_back(chain);
    first_sample += source.size;
  }
  const int64_t remaining = s.epoch_size - consumed;
  samples_ = s.drop_last ? remaining / s.world_size / s.batch_size * s.batch_size
                         : (remaining + s.world_size - 1) / s.world_size;
}

std::vector<Pick> Share::picks(int64_t first, int64_t count) const {
  const auto& s = settings_;
  std::vector<Pick> picks;
  Window window;
  for (int64_t i = first; i < std::min(first + count, samples_); ++i) {
    const auto [position, source, round, in_round] = locate(i, window);
    const Chain& chain = chains_[source];
    const uint64_t seed = s.sources.empty() ? combine(kShuffleStream, s.seed, round)
                                            : combine(kSourceStream, s.seed, source, round);
    uint64_t sample = in_round;
    if (chain.blocks) {
      sample = chain.blocks->sample_at(in_round, seed);
    } else if (s.shuffle) {
      sample = Permutation(chain.size, seed)(in_round);
    }
    if (!chain.weights.empty()) {
      const auto choose = s.version_1_weights ? weighted_sample_v1 : weighted_sample;
      sample = choose(chain.weights, sample, chain.size, combine(kCombStream, seed));
    }
    picks.push_back({chain.first_sample + static_cast<int64_t>(sample), position,
                     draw_seed(s.seed, epoch_, position), position < s.epoch_size});
  }
  return picks;
}

std::vector<int64_t> Share::windows(int64_t first, int64_t count) const {
  std::vector<int64_t> windows;
  Window of_turns;
  for (int64_t i = first; i < std::min(first + count, samples_); ++i) {
    const Location at = locate(i, of_turns);
    const auto& blocks = chains_[at.source].blocks;
    const uint64_t window =
        blocks ? at.round * blocks->windows() + blocks->window_at(at.in_round) : 0;
    windows.push_back(static_cast<int64_t>(window & INT64_MAX));
  }
  return windows;
}

int64_t Share::consumed_after(int64_t taken) const {
  return std::min(consumed_ + taken * settings_.world_size, settings_.epoch_size);
}

Share::Location Share::locate(int64_t taken, Window& window) const {
  const auto& s = settings_;
  const int64_t position = consumed_ + s.rank + taken * s.world_size;
  const __uint128_t in_chain = __uint128_t{epoch_} * turns_ + position % s.epoch_size / s.repeats;
  const Turn turn = s.sources.empty() ? Turn{0, in_chain} : turn_at(in_chain, window);
  const int64_t size = chains_[turn.source].size;
  return {position, turn.source, static_cast<uint64_t>(turn.earlier / size),
          static_cast<uint64_t>(turn.earlier % size)};
}

// With blocks, the lanes take each turn together, so that a rank stays in one lane of every source.
// A turn belongs to the epoch in which it begins, and no window reaches over an epoch's end.
Turn Share::turn_at(__uint128_t in_chain, Window& window) const {
  const auto& s = settings_;
  const uint64_t lanes = s.blocks ? s.blocks->lanes : 1;
  const __uint128_t turn = in_chain / lanes;
  if (turn < window.first || turn >= window.first + window.turns.size()) {
    const uint64_t most = s.blocks ? kTurnsInWindowOfBlocks : kTurnsInWindow;
    const __uint128_t epoch = turn * lanes / turns_;
    const __uint128_t begin = (epoch * turns_ + lanes - 1) / lanes;
    const __uint128_t end = ((epoch + 1) * turns_ + lanes - 1) / lanes;
    const __uint128_t number = (turn - begin) / most;
    window.first = begin + number * most;
    const auto count = static_cast<size_t>(std::min<__uint128_t>(most, end - window.first));
    const uint64_t seed = combine(kTurnStream, s.shuffle ? s.seed : 0, epoch, number);
    window.turns = window_of_turns(s.sources, window.first, count, seed);
  }
  const Turn& found = window.turns[static_cast<size_t>(turn - window.first)];
  return {found.source, found.earlier * lanes + in_chain % lanes};
}

}  // namespace pyshard::order
