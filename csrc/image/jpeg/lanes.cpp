#include "image/jpeg/lanes.h"

#include <algorithm>
#include <type_traits>

#include "image/kernels/vectorize.h"

namespace pyshard::image::jpeg {
namespace {

// Keeps compilers from holding any part of these in registers, which are all needed.
template <typename... Objects>
void leave_in_memory(Objects&... objects) {
  ([](auto& object) { asm volatile("" : "+m"(object)); }(objects), ...);
}

// A value on its way to its block. Its address comes at the end of a long chain of loads, and
// later loads would wait for it. So it is stored a round later, when the address has long been
// known. Each lane's values are still stored in their order, and all before `run_rounds` returns.
struct LateStore {
  int16_t* to;
  int16_t value;

  void finish() const { *to = value; }
};

// Takes one entry's bits. What a lane makes of them replaces `late`, which is finished first.
void take(auto skip, const Machine<Skip>& /*machine*/, uint32_t* /*out*/, uint64_t& bits,
          size_t& state, LateStore& /*late*/) {
  bits <<= skip().length;
  state += skip().advance;
}

void take(auto symbol, const Machine<Symbol>& machine, int16_t* out, uint64_t& bits, size_t& state,
          LateStore& late) {
  if constexpr (kStoresLate) late.finish();
  const size_t length = symbol().length;
  state += symbol().advance;
  late.value = static_cast<int16_t>((bits >> (-length & 63)) + symbol().delta);
  bits <<= length;
  late.to = out + machine.place[state];
  if constexpr (!kStoresLate) late.finish();
}

// A round's bits end in a mark. How far it moves up tells how many were taken.
uint64_t begin_round(const DecodeLane& lane, const uint8_t* data, size_t /*state*/) {
  return Bits::peek(data, lane.position) | 1;
}

void end_round(DecodeLane& lane, uint64_t bits, size_t& /*state*/) {
  lane.position += __builtin_ctzll(bits);
}

// Skips have no limit on their length, so a round may, rarely, take more bits than it has. Here the
// mark follows the last true bit, and is then lost. The lane stalls where the round began.
uint64_t begin_round(SkipLane& lane, const uint8_t* data, size_t state) {
  lane.state = state;
  return (Bits::peek(data, lane.position / 8 * 8) | 1) << lane.position % 8;
}

void end_round(SkipLane& lane, uint64_t bits, size_t& state) {
  if (bits == 0) [[unlikely]] {
    state = lane.state + kNotInTable;
    return;
  }
  lane.position = lane.position / 8 * 8 + __builtin_ctzll(bits);
}

void settle(SkipLane& lane, const Machine<Skip>& machine, size_t& state) {
  *lane.out = static_cast<uint32_t>(lane.position);
  lane.out += machine.ended[state];
  state = machine.settled[state];
}

void settle(DecodeLane& lane, const Machine<Symbol>& machine, size_t& state) {
  lane.out += size_t{kBlockValues} * machine.ended[state];
  state = machine.settled[state];
}

// Takes the rare symbol that is not in a table.
template <typename Lane, typename Entry>
void unstall(Lane& lane, const Machine<Entry>& machine, const uint8_t* data,
             const Codebook& codebook) {
  lane.state -= kNotInTable;
  if (values_in(lane.state) < 0) {
    lane.state -= kEscape;
    lane.position -= kEscapeBits;
  }
  uint64_t bits = Bits::peek(data, lane.position);
  const Symbol symbol = codebook.read(lane.state, bits);
  if (symbol.length == 0) {
    lane.stop = {};
    return;
  }
  int16_t unused = 0;
  LateStore late{&unused, 0};
  take([&] { return symbol; }, machine, lane.out, bits, lane.state, late);
  late.finish();
  lane.position += symbol.length;
  settle(lane, machine, lane.state);
}

// In each round, every lane peeks once and takes a few entries. Only its bits and its state change
// meanwhile, so that all lanes fit in registers.
template <size_t kCount, typename Lane, typename Entry>
void run_rounds(std::array<Lane, kCount>& lanes, const Machine<Entry>& machine,
                const uint8_t* data) {
  constexpr bool kLate = kStoresLate && std::is_same_v<Lane, DecodeLane>;
  int16_t unused = 0;
  std::array<LateStore, kCount * Entry::kPerPeek> late;
  if constexpr (kLate) late.fill({&unused, 0});
  std::array<size_t, kCount> states;
#pragma GCC unroll 8
  for (size_t i = 0; i < kCount; ++i) states[i] = lanes[i].state;
  while (true) {
    std::array<uint64_t, kCount> bits;
#pragma GCC unroll 8
    for (size_t i = 0; i < kCount; ++i) bits[i] = begin_round(lanes[i], data, states[i]);
    leave_in_memory(lanes);
#pragma GCC unroll 8
    for (int entry = 0; entry < Entry::kPerPeek; ++entry) {
#pragma GCC unroll 8
      for (size_t i = 0; i < kCount; ++i) {
        take(look_up(machine.table[states[i]], bits[i]), machine, lanes[i].out, bits[i], states[i],
             late[entry * kCount + i]);
        if constexpr (kLate) leave_in_memory(lanes, late);
      }
    }
    size_t all_states = SIZE_MAX;
#pragma GCC unroll 8
    for (size_t i = 0; i < kCount; ++i) {
      end_round(lanes[i], bits[i], states[i]);
      settle(lanes[i], machine, states[i]);
      all_states &= states[i];
    }
    bool leave = is_stalled(all_states);
#pragma GCC unroll 8
    for (size_t i = 0; i < kCount; ++i) leave = leave || lanes[i].done();
    if (leave) break;
  }
#pragma GCC unroll 8
  for (size_t i = 0; i < kCount; ++i) lanes[i].state = states[i];
  if constexpr (kLate) std::ranges::for_each(late, &LateStore::finish);
}

template <size_t kCount, typename Lane, typename Entry>
void interleave(std::span<Lane* const> given, const Machine<Entry>& machine, const uint8_t* data,
                const Codebook& codebook) {
  if constexpr (kCount > 1) {
    if (given.size() < kCount) return interleave<kCount - 1>(given, machine, data, codebook);
  }
  vectorized([&] {
    // Copies that no store can seem to change.
    const Machine<Entry>& own_machine = machine;
    const uint8_t* const own_data = data;
    std::array<Lane, kCount> lanes;
    for (size_t i = 0; i < kCount; ++i) lanes[i] = *given[i];
    while (std::ranges::none_of(lanes, &Lane::done)) {
      run_rounds(lanes, own_machine, own_data);
      for (Lane& lane : lanes) {
        if (is_stalled(lane.state)) unstall(lane, own_machine, own_data, codebook);
      }
    }
    for (size_t i = 0; i < kCount; ++i) *given[i] = lanes[i];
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
