#pragma once

#include <array>
#include <cstdint>

namespace pyshard::order {

// A random bijection of [0, size), computed for one position at a time in constant memory.
class Permutation {
 public:
  Permutation(uint64_t size, uint64_t seed);

  // `position` must be below the size.
  uint64_t operator()(uint64_t position) const;

 private:
  uint64_t size_;
  int half_bits_;
  std::array<uint64_t, 8> round_keys_{};
};

}  // namespace pyshard::order
