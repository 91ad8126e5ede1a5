// Systematic sampling: which sample fills each place of a weighted round. It is all in integers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace pyshard::order {

// The samples' weights lie end to end, and a comb of `places` evenly spaced teeth is laid over
// them. So a sample gets its share of the places, rounded down or up. `shift` moves the comb by up
// to one tooth, and if it is uniform, the rounding has no bias.
//
// `ends` are the running sums of the weights, of which the last is from 1 to 2^63.
inline uint64_t sample_under_comb(std::span<const int64_t> ends, uint64_t place, uint64_t places,
                                  uint64_t shift) {
  const auto total = static_cast<__uint128_t>(ends.back());
  const auto tooth = static_cast<int64_t>((place * total + (shift * total >> 64)) / places);
  return static_cast<uint64_t>(std::ranges::upper_bound(ends, tooth) - ends.begin());
}

}  // namespace pyshard::order
