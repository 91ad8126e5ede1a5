#include "image/codecs/png_checksums.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/bytes.h"
#include "image/kernels/vectorize.h"

namespace pyshard::image {
namespace {

// Entry [n][b] is the remainder of the byte b followed by n zero bytes.
constexpr auto kRemainders = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (0xedb88320 * (crc & 1));
      table[byte] = crc;
    }
  }
  return tables;
}();

uint32_t update_crc(uint32_t crc, std::span<const uint8_t> bytes) {
  for (; bytes.size() >= 8; bytes = bytes.subspan(8)) {
    const uint64_t word = load<uint64_t>(bytes.data()) ^ crc;
    crc = 0;
    for (int i = 0; i < 8; ++i) crc ^= kRemainders[7 - i][word >> 8 * i & 255];
  }
  for (const uint8_t byte : bytes) crc = crc >> 8 ^ kRemainders[0][(crc ^ byte) & 255];
  return crc;
}

// The CRC's polynomial divides x^300 + x^155 + x^117 + x^89 + 1, and so also the eighth power of
// that, which has the same exponents in bytes. So the CRC stays the same if a byte is cleared and
// XORed into the bytes 145, 183, 211 and 300 places later. That takes only vector XORs, and leaves
// a short tail for the tables.
constexpr std::array<size_t, 4> kSteps{300, 211, 183, 145};
constexpr size_t kReach = kSteps.front();
constexpr size_t kVector = 32;

// Writes the value that each byte has when it is cleared. Those of earlier bytes precede `out`.
void fold(const uint8_t* bytes, size_t count, uint8_t* out) {
  using Vector = uint8_t __attribute__((vector_size(kVector)));
  for (size_t i = 0; i < count; i += kVector) {
    Vector sum;
    std::memcpy(&sum, bytes + i, kVector);
    for (const size_t back : kSteps) {
      Vector earlier;
      std::memcpy(&earlier, out + i - back, kVector);
      sum ^= earlier;
    }
    std::memcpy(out + i, &sum, kVector);
  }
}

}  // namespace

uint32_t crc32_of(std::span<const uint8_t> bytes) {
  constexpr size_t kHistory = round_up(kReach, kVector);
  constexpr size_t kBlock = 4096;
  if (bytes.size() < 2 * kReach) return ~update_crc(~0U, bytes);

  alignas(kVector) std::array<uint8_t, kHistory + kBlock> window;
  uint8_t* const block = &window[kHistory];
  std::memset(window.data(), 0, kHistory);
  std::memset(block - kReach, 0xff, 4);  // This inverts the first four bytes, as the CRC requires.
  while (bytes.size() >= kReach + kVector) {
    const size_t count = std::min(kBlock, (bytes.size() - kReach) / kVector * kVector);
    vectorized([&] { fold(bytes.data(), count, block); });
    std::memmove(window.data(), &window[count], kHistory);
    bytes = bytes.subspan(count);
  }
  std::array<uint8_t, kReach + kVector> tail;
  std::memset(block, 0, tail.size());
  for (size_t i = 0; i < bytes.size(); ++i) {
    uint8_t sum = bytes[i];
    for (const size_t back : kSteps) sum ^= *(block + i - back);
    tail[i] = sum;
  }
  return ~update_crc(0, {tail.data(), bytes.size()});
}

uint32_t adler32_of(std::span<const uint8_t> bytes) {
  constexpr uint64_t kModulus = 65521;
  constexpr size_t kLanes = 32;
  constexpr size_t kRounds = 22;  // The most for which a lane's sums fit in 16 bits.
  uint64_t sum = 1;
  uint64_t sum_of_sums = 0;
  vectorized([&] {
    for (; bytes.size() >= kLanes * kRounds; bytes = bytes.subspan(kLanes * kRounds)) {
      // Each 16-bit word holds an even and an odd byte, which are summed separately.
      using Words = uint16_t __attribute__((vector_size(kLanes)));
      std::array<Words, 2> sums{};
      std::array<Words, 2> earlier{};
      for (size_t round = 0; round < kRounds; ++round) {
        Words words;
        std::memcpy(&words, &bytes[round * kLanes], kLanes);
        earlier[0] += sums[0];
        earlier[1] += sums[1];
        sums[0] += words & 255;
        sums[1] += words >> 8;
      }
      uint32_t total = 0;
      uint32_t weighted = 0;
      for (uint32_t odd = 0; odd < 2; ++odd) {
        const auto lane_sums = load<std::array<uint16_t, kLanes / 2>>(&sums[odd]);
        const auto lane_earlier = load<std::array<uint16_t, kLanes / 2>>(&earlier[odd]);
        for (uint32_t i = 0; i < kLanes / 2; ++i) {
          total += lane_sums[i];
          weighted +=
              uint32_t{kLanes} * lane_earlier[i] + (uint32_t{kLanes} - 2 * i - odd) * lane_sums[i];
        }
      }
      sum_of_sums = (sum_of_sums + kLanes * kRounds * sum + weighted) % kModulus;
      sum = (sum + total) % kModulus;
    }
  });
  for (const uint8_t byte : bytes) {
    sum += byte;
    sum_of_sums += sum;
  }
  return (sum_of_sums % kModulus) << 16 | sum % kModulus;
}

}  // namespace pyshard::image
