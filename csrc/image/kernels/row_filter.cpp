#include "image/kernels/row_filter.h"

#include <algorithm>

namespace pyshard::image {

bool RowFilter::assign(const Filter& filter) {
  constexpr size_t kHalf = kOutputs / 2;
  constexpr int kLastPlace = 16 - 4;  // At which a window still holds four taps.
  const size_t count = round_up(filter.outputs.size(), kOutputs) / kOutputs;
  const size_t most_pairs = std::min<size_t>(filter.pitch / 2, kMostPairs);
  groups_ = {reinterpret_cast<Group*>(group_memory_.reserve(count * sizeof(Group))), count};
  auto* weights =
      reinterpret_cast<Pairs*>(weight_memory_.reserve(count * most_pairs * 2 * sizeof(Pairs)));

  for (size_t g = 0; g < count; ++g) {
    std::array<Filter::Taps, kOutputs> outputs;
    int pairs = 1;
    for (size_t i = 0; i < kOutputs; ++i) {
      outputs[i] = filter.outputs[std::min(g * kOutputs + i, filter.outputs.size() - 1)];
      pairs = std::max(pairs, divide_up(outputs[i].count, 2));
    }
    if (pairs > kMostPairs) return false;
    // A flip reverses the outputs.
    const auto first_from = [&](size_t i) {
      return std::min(outputs[i].first, outputs[i + kHalf - 1].first);
    };
    Group& group = groups_[g] = {{}, {first_from(0), first_from(kHalf)}, pairs, weights};
    for (size_t i = 0; i < kOutputs; ++i) {
      const int place = outputs[i].first - group.firsts[i / kHalf];
      if (place > kLastPlace) return false;
      group.picks[i] = 0x80018000 + place * 0x10001;  // 0x80 picks a zero.
    }
    for (int tap = 0; tap < 2 * pairs; tap += 2, weights += 2) {
      for (size_t i = 0; i < kOutputs; ++i) {
        weights[0][i] = load<uint32_t>(&filter.high[outputs[i].weights + tap]);
        weights[1][i] = load<uint32_t>(&filter.low[outputs[i].weights + tap]);
      }
    }
  }
  return true;
}

void RowFilter::trim() {
  groups_ = {};
  group_memory_.trim();
  weight_memory_.trim();
}

}  // namespace pyshard::image
