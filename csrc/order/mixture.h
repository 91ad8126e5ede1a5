// Which source each turn of a mix takes its sample from: a pure function, in integers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace pyshard::order {

struct Source {
  int64_t size;
  int64_t weight;  // At least 1. Together they are at most 2^62.
};

struct Turn {
  size_t source;
  __uint128_t earlier;  // How many turns that source has had before this one.
};

// The `count` turns from `first` on, of an endless sequence that is cut into such windows:
//
// 1. The sources are halved again and again, and the two halves take turns as the steps of a
//    straight line do. Any stretch of that sequence holds each source's share, to within less than
//    ceil(log2(sources)) turns.
// 2. The window's stretch is cut in two, and a coin decides which piece goes to the even places and
//    which to the odd ones. The same is done within each. So the places that are equal modulo a
//    power of two, which are one rank's, get a stretch too.
// 3. Each source's turns are numbered in the order in which they now come.
std::vector<Turn> window_of_turns(const std::vector<Source>& sources, __uint128_t first,
                                  size_t count, uint64_t seed);

}  // namespace pyshard::order
