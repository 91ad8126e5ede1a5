#include "order/permutation.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/hash.h"

namespace pyshard::order {

// A Feistel network permutes the numbers of 2 * half_bits_ bits. Applying it until the result is
// below the size again permutes [0, size). Very narrow networks mix poorly, hence the 4 bits.
Permutation::Permutation(uint64_t size, uint64_t seed)
    : size_(size), half_bits_(std::max(4, static_cast<int>(std::bit_width(size) + 1) / 2)) {
  Random random(seed);
  for (uint64_t& key : round_keys_) key = random.bits();
}

uint64_t Permutation::operator()(uint64_t position) const {
  const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
  do {
    uint64_t left = position >> half_bits_;
    uint64_t right = position & mask;
    for (const uint64_t key : round_keys_) {
      left = std::exchange(right, left ^ (mix(right + key) & mask));
    }
    position = left << half_bits_ | right;
  } while (position >= size_);
  return position;
}

}  // namespace pyshard::order
