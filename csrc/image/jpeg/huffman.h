// One Huffman code, and the tables that decode or skip its symbols in one look.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace pyshard::image::jpeg {

#ifndef SB
#define SB 10
#endif
#ifndef KB
#define KB 11
#endif
inline constexpr int kDecodeBits = SB;  // Those that index a table.
inline constexpr int kSkipBits = KB;
inline constexpr int kMostBitsInTable = 19;  // Three entries' bits fit in one peek.
inline constexpr int kEndOfBlock = 64;       // As an advance.
inline constexpr int kMostSkipped = 8;       // Values in a Skip of several symbols.

// A symbol with its extra bits.
struct Symbol {
  uint8_t length;   // In bits. 0 if the table doesn't have it, or it is no symbol at all.
  uint8_t advance;  // The values that it stands for. All but the last are zero.
  uint16_t delta;   // Added to all its bits, it gives that last value, modulo 2^16.
};

struct Skip {
  uint8_t length;
  uint8_t advance;
};

using DecodeTable = std::array<Symbol, 1 << kDecodeBits>;
using SkipTable = std::array<Skip, 1 << kSkipBits>;

class Code {
 public:
  explicit Code(bool dc) : dc_(dc) {}

  // The table that was last assigned, as the file has it. Empty if it was refused.
  std::string_view table() const { return table_; }
  // False for a table that libjpeg would refuse.
  bool assign(std::string_view table);

  // The symbol that `bits` start with, however long it is.
  Symbol read(uint64_t bits) const;

  void fill(DecodeTable& table) const;
  void fill(SkipTable& table) const;
  // Each entry skips as many symbols as its index tells, up to the end of the block.
  void fill_with_several(SkipTable& table) const;

 private:
  static constexpr int kLongest = 16;

  // `code` has `length` bits, and `positive` is the bit after it.
  Symbol symbol(uint32_t code, int length, bool positive) const;
  template <typename Visit>
  void for_each_code(int longest, Visit visit) const;

  bool dc_;
  std::string table_;
  // By length, from 1: the first code that is longer, padded to 16 bits; and what to add to a code
  // for its symbol's place in `table_`.
  std::array<uint16_t, kLongest> limits_{};
  std::array<int, kLongest> places_{};
};

}  // namespace pyshard::image::jpeg
