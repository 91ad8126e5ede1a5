// Groups samples into packs whose lengths add up to at most a budget.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace pyshard::order {

struct Packs {
  std::vector<int64_t> members;  // The samples, pack by pack.
  std::vector<int64_t> sizes;    // The number of samples in each pack.
};

// Takes the samples in a random order, or without a `seed` in their own, and packs each window of
// them by best fit, the longest first. Without a `seed`, a window holds only a few packs. Resume
// states depend on the exact result.
// Throws std::invalid_argument unless every length is between 0 and `budget`.
Packs pack(std::span<const int64_t> lengths, int64_t budget, std::optional<uint64_t> seed);

}  // namespace pyshard::order
