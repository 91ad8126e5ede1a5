// Hashes and random draws. Stored indexes and resume states depend on their exact values, so
// changing one needs a new version of those formats.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "base/bytes.h"

namespace pyshard {

inline constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

// SplitMix64's finaliser: a bijection in which each input bit reaches each output bit.
constexpr uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

constexpr uint64_t extend(uint64_t hash, uint64_t next) {
  return mix((hash ^ next) + kGoldenRatio);
}

// Hashes numbers in order: (1, 0) and (0, 1) are unrelated.
template <typename... Rest>
constexpr uint64_t combine(uint64_t first, Rest... rest) {
  uint64_t hash = mix(first + kGoldenRatio);
  ((hash = extend(hash, static_cast<uint64_t>(rest))), ...);
  return hash;
}

// Notices damage and tells names apart. It is not cryptographic.
inline uint64_t hash_bytes(std::string_view bytes) {
  uint64_t hash = bytes.size();
  if (bytes.size() >= 32) {
    std::array<uint64_t, 4> lanes{1, 2, 3, 4};
    for (; bytes.size() >= 32; bytes.remove_prefix(32)) {
      for (size_t i = 0; i < lanes.size(); ++i) {
        lanes[i] = std::rotl((lanes[i] ^ load<uint64_t>(&bytes[8 * i])) * kGoldenRatio, 29);
      }
    }
    hash = combine(hash, lanes[0], lanes[1], lanes[2], lanes[3]);
  }
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    hash = combine(hash, load<uint64_t>(bytes.data()));
  }
  uint64_t tail = 0;
  for (const char byte : bytes) tail = tail << 8 | static_cast<uint8_t>(byte);
  return combine(hash, tail);
}

// A stream of draws that is the same on every platform, unlike <random>'s distributions.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits() { return mix(state_ += kGoldenRatio); }
  // In [0, 1).
  double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }
  double uniform(double low, double high) { return low + (high - low) * uniform(); }
  // In [0, count).
  int below(int count) { return static_cast<int>(bits() % static_cast<uint64_t>(count)); }

 private:
  uint64_t state_;
};

}  // namespace pyshard
