// Which sample fills each place of a weighted round. All arithmetic is in integers.
//
// The samples' weights are laid end to end, and a comb with one evenly spaced tooth for each place
// is laid over them. A sample gets one place for each tooth that falls on its weight, so it gets
// its share of the places, rounded down or up. The comb is shifted at random by up to one tooth,
// which makes the rounding unbiased.
//
// In both functions, `ends` are the running sums of the weights, of which the last is from 1 to
// 2^63. Ascending places give ascending samples, which keeps the runs of Blocks together.
#pragma once

#include <cstdint>
#include <span>

namespace pyshard::order {

// The weights are laid out in a random order: the samples are halved again and again, and a coin
// decides which half comes first. So the teeth cannot line up with a pattern in the stored order.
uint64_t weighted_sample(std::span<const int64_t> ends, uint64_t place, uint64_t places,
                         uint64_t seed);

// The weights are laid out in stored order. Resume states of version 1 finish their epoch this way.
uint64_t weighted_sample_v1(std::span<const int64_t> ends, uint64_t place, uint64_t places,
                            uint64_t seed);

}  // namespace pyshard::order
