#include "image/jpeg/lanes.h"

#include "image/kernels/vectorize.h"

namespace pyshard::image::jpeg {
namespace {

template <typename T>
T* plus_bytes(T* pointer, size_t bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<char*>(pointer) + bytes);
}

// A lane while it is in registers.
template <typename Lane>
struct Reader {
  uint64_t bits;
  size_t position;
  size_t state;
  decltype(Lane::out) out;
};

// The rare symbol that is not in a table. At a bad code the lane stays where it is.
template <typename Lane>
__attribute__((noinline)) Symbol read_slowly(Lane& lane, const Codebook& codebook, size_t state,
                                             uint64_t bits) {
  const Symbol symbol = codebook.read(state, bits);
  if (symbol.length == 0) lane.stop = {};
  return symbol;
}

void step(Reader<SkipLane>& reader, SkipLane& lane, const SkipMachine& machine, const uint8_t* data,
          const Codebook& codebook) {
  auto& [bits, position, state, out] = reader;
  const Skip& skip = machine.table[state][bits >> (64 - kSkipBits)];
  size_t length = skip.length;
  uint32_t advance = skip.advance;
  if (__builtin_expect(length == 0, 0)) {
    const Symbol symbol = read_slowly(lane, codebook, state, Bits::peek(data, position));
    advance = symbol.advance;
    position += symbol.length;
    bits = Bits::peek(data, position);
  }
  bits <<= length;
  position += length;
  state = machine.settled[state] + advance;
  *out = static_cast<uint32_t>(position);
  out = plus_bytes(out, machine.step[state]);
}

void step(Reader<DecodeLane>& reader, DecodeLane& lane, const DecodeMachine& machine,
          const uint8_t* data, const Codebook& codebook) {
  auto& [bits, position, state, out] = reader;
  const Symbol& found = machine.table[state][bits >> (64 - kDecodeBits)];
  const size_t length = found.length;
  uint32_t advance = found.advance;
  uint16_t value = 0;
  if (__builtin_expect(length != 0, 1)) {
    value = static_cast<uint16_t>((bits >> (-length & 63)) + found.delta);
    bits <<= length;
    position += length;
  } else {
    bits = Bits::peek(data, position);
    const Symbol symbol = read_slowly(lane, codebook, state, bits);
    advance = symbol.advance;
    value = static_cast<uint16_t>((bits >> (-symbol.length & 63)) + symbol.delta);
    position += symbol.length;
    bits = Bits::peek(data, position);
  }
  state = machine.settled[state] + advance;
  out[machine.place[state]] = static_cast<int16_t>(value);
  out = plus_bytes(out, machine.step[state]);
}

template <size_t kCount, typename Lane, typename Machine>
void interleave(std::span<Lane* const> given, const Machine& machine, const uint8_t* data,
                const Codebook& codebook) {
  if constexpr (kCount > 1) {
    if (given.size() < kCount) return interleave<kCount - 1>(given, machine, data, codebook);
  }
  vectorized([given, &machine, data, &codebook] {
    std::array<Lane, kCount> lanes;
    std::array<Reader<Lane>, kCount> readers;
#pragma GCC unroll 8
    for (size_t i = 0; i < kCount; ++i) {
      lanes[i] = *given[i];
      readers[i] = {0, lanes[i].position, lanes[i].state, lanes[i].out};
    }
    const auto any_done = [&] {
#pragma GCC unroll 8
      for (size_t i = 0; i < kCount; ++i) {
        if (Lane{readers[i].position, 0, readers[i].out, lanes[i].stop}.done()) return true;
      }
      return false;
    };
    while (!any_done()) {
#pragma GCC unroll 8
      for (size_t i = 0; i < kCount; ++i) readers[i].bits = Bits::peek(data, readers[i].position);
#pragma GCC unroll 8
      for (int symbol = 0; symbol < kSymbolsPerRound; ++symbol) {
#pragma GCC unroll 8
        for (size_t i = 0; i < kCount; ++i) step(readers[i], lanes[i], machine, data, codebook);
      }
    }
#pragma GCC unroll 8
    for (size_t i = 0; i < kCount; ++i) {
      *given[i] = {readers[i].position, readers[i].state, readers[i].out, lanes[i].stop};
    }
  });
}

}  // namespace

void advance(std::span<SkipLane* const> lanes, const Bits& bits, Codebook& codebook) {
  interleave<kSkipLanes>(lanes, codebook.skip_machine(), bits.data(), codebook);
}

void advance(std::span<DecodeLane* const> lanes, const Bits& bits, Codebook& codebook) {
  interleave<kDecodeLanes>(lanes, codebook.decode_machine(), bits.data(), codebook);
}

}  // namespace pyshard::image::jpeg
