// A frame's Huffman codes as state machines, so that moving from value to value, block to block and
// table to table takes no branch. Several streams can then share one loop.
#pragma once

#include <array>
#include <cstdint>

#include "image/jpeg/frame.h"
#include "image/jpeg/huffman.h"

namespace pyshard::image::jpeg {

// A state is first_state(block) + the values of that block, within its MCU, that have been read.
// Each entry's advance is added to it. From kBlockValues on the block has ended, and below kEscape
// it is stalled. Either way, its entries take no bits until it has been settled.
inline constexpr size_t kStatesPerBlock = 512;
inline constexpr int kLowestValues = kEscape + kNotInTable;

constexpr size_t first_state(size_t block) { return block * kStatesPerBlock - kLowestValues; }
constexpr int values_in(size_t state) {
  return static_cast<int>(state % kStatesPerBlock) + kLowestValues;
}
// Of a settled state, or of several of them ANDed together.
constexpr bool is_stalled(size_t state) { return (state & 128) == 0; }

template <typename Entry>
struct Machine {
  template <typename T>
  using ByState = std::array<T, kMostBlocks * kStatesPerBlock>;

  ByState<const Entry*> table;
  ByState<uint16_t> settled;  // The next block's start, if the block has ended.
  ByState<uint8_t> ended;
  // Of the value just read, in its block. Where there is none, the next block's DC stands in.
  ByState<uint8_t> place;
};

// One thread reuses it, and builds only what differs from the last image's.
class Codebook {
 public:
  // False if the frame has a table that libjpeg would refuse.
  bool assign(const Frame& frame);
  const Machine<Skip>& skip_machine();
  const Machine<Symbol>& decode_machine();

  // For the symbols that tables leave out. Its length is 0 at a bad code.
  Symbol read(size_t state, uint64_t bits) const;
  // After decode_machine().
  const Symbol* dc_table(size_t block) const {
    return codes_[shape_.codes[block]].dc.entries.data();
  }
  // The blocks after which the sequence of codes repeats.
  int period() const { return period_; }

 private:
  struct Codes {
    Code dc_code{true};
    Code ac_code{false};
    bool can_decode = false;
    bool can_skip = false;
    Table<Symbol, kDcBits> dc;
    Table<Symbol, kAcBits> ac;
    Table<Symbol, kSecondBits> second;
    Table<Skip, kSecondBits> second_skip;
    Table<Skip, kDcBits> dc_skip;
    Table<Skip, kAcBits> ac_skip;
    Table<Skip, kSeveralBits> several_ac_skips;
  };

  struct Shape {
    int blocks = 0;
    int distinct_codes = 0;
    std::array<int, kMostBlocks> codes{};  // By block.

    bool operator==(const Shape&) const = default;
  };

  template <typename Entry, typename TableFor>
  void build(Machine<Entry>& machine, TableFor table_for) const;

  Shape shape_;
  int period_ = 1;
  std::array<Codes, kMostComponents> codes_;
  Shape skip_shape_;
  Machine<Skip> skip_;
  Shape decode_shape_;
  Machine<Symbol> decode_;
};

}  // namespace pyshard::image::jpeg
