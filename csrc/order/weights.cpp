#include "order/weights.h"

#include <algorithm>

#include "base/hash.h"

namespace pyshard::order {
namespace {

// Tooth `n` lies at (n * total + shift) / places, rounded down. The shift is below the total.
uint64_t shift_of(uint64_t total, uint64_t seed) {
  return static_cast<uint64_t>(__uint128_t{seed} * total >> 64);
}

}  // namespace

uint64_t weighted_sample(std::span<const int64_t> ends, uint64_t place, uint64_t places,
                         uint64_t seed) {
  const auto total = static_cast<uint64_t>(ends.back());
  const uint64_t rounding = total - 1 - shift_of(total, seed);
  const auto teeth_before = [&](uint64_t point) {
    return static_cast<uint64_t>((__uint128_t{point} * places + rounding) / total);
  };
  const auto weight_before = [&](size_t sample) {
    return sample == 0 ? 0 : static_cast<uint64_t>(ends[sample - 1]);
  };

  // The weights of the samples from `begin` to `end` start at `start` under the comb. They hold the
  // teeth from `first_tooth` to `end_tooth`, and `place` counts among those teeth.
  size_t begin = 0;
  size_t end = ends.size();
  uint64_t start = 0;
  uint64_t first_tooth = 0;
  uint64_t end_tooth = places;
  while (end - begin > 1) {
    const size_t middle = begin + (end - begin) / 2;
    const bool left_leads = (combine(seed, middle) & 1) == 0;
    const uint64_t split = start + (left_leads ? weight_before(middle) - weight_before(begin)
                                               : weight_before(end) - weight_before(middle));
    const uint64_t split_tooth = teeth_before(split);
    const uint64_t left_teeth = left_leads ? split_tooth - first_tooth : end_tooth - split_tooth;
    const bool goes_left = place < left_teeth;
    if (goes_left) {
      end = middle;
    } else {
      begin = middle;
      place -= left_teeth;
    }
    if (goes_left == left_leads) {
      end_tooth = split_tooth;
    } else {
      start = split;
      first_tooth = split_tooth;
    }
  }
  return begin;
}

uint64_t weighted_sample_v1(std::span<const int64_t> ends, uint64_t place, uint64_t places,
                            uint64_t seed) {
  const auto total = static_cast<uint64_t>(ends.back());
  const auto tooth =
      static_cast<int64_t>((__uint128_t{place} * total + shift_of(total, seed)) / places);
  return static_cast<uint64_t>(std::ranges::upper_bound(ends, tooth) - ends.begin());
}

}  // namespace pyshard::order
