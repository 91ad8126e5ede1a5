// A frame's Huffman codes as state machines, so that moving from value to value, block to block and
// table to table takes no branch. Several streams can then share one loop.
#pragma once

#include <array>
#include <cstdint>

#include "image/jpeg/frame.h"
#include "image/jpeg/huffman.h"

namespace pyshard::image::jpeg {

// A state is block * kStatesPerBlock + the values of that block, within its MCU, that have been
// read. After a symbol, the state is settled[state] + its advance; so a count of kBlockValues or
// more stands for the start of the next block.
inline constexpr size_t kStatesPerBlock = kBlockValues + kEndOfBlock;

template <typename T>
using ByState = std::array<T, kMostBlocks * kStatesPerBlock>;

struct SkipMachine {
  ByState<const Skip*> table;
  ByState<uint32_t> settled;
  ByState<size_t> step;  // In bytes: one position's if a block has just ended.
};

struct DecodeMachine {
  ByState<const Symbol*> table;
  ByState<uint32_t> settled;
  ByState<uint16_t> place;  // Of the value just read, among those of the MCU.
  ByState<size_t> step;     // In bytes: one MCU's values if it has just ended.
};

// One thread reuses it, and builds only what differs from the last image's.
class Codebook {
 public:
  // False if the frame has a table that libjpeg would refuse.
  bool assign(const Frame& frame);
  const SkipMachine& skip_machine();
  const DecodeMachine& decode_machine();

  // For the symbols that tables leave out.
  Symbol read(size_t state, uint64_t bits) const;
  // After decode_machine().
  const DecodeTable& dc_table(int block) const { return codes_[shape_.codes[block]].dc; }
  // The blocks after which the sequence of codes repeats.
  int period() const { return period_; }

 private:
  struct Codes {
    Code dc_code{true};
    Code ac_code{false};
    bool can_decode = false;
    bool can_skip = false;
    DecodeTable dc;
    DecodeTable ac;
    SkipTable dc_skip;
    SkipTable ac_skip;
    SkipTable several_ac_skips;
  };

  struct Shape {
    int blocks = 0;
    int distinct_codes = 0;
    std::array<int, kMostBlocks> codes{};  // By block.

    bool operator==(const Shape&) const = default;
  };

  size_t settle(size_t state) const;

  Shape shape_;
  int period_ = 1;
  std::array<Codes, kMostComponents> codes_;
  Shape skip_shape_;
  SkipMachine skip_;
  Shape decode_shape_;
  DecodeMachine decode_;
};

}  // namespace pyshard::image::jpeg
