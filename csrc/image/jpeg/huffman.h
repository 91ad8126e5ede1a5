// One Huffman code, and the tables that decode or skip its symbols in one look.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "image/jpeg/bits.h"

namespace pyshard::image::jpeg {

inline constexpr int kMostSkipped = 8;  // Values in a Skip of several symbols.
// Three advances that are no counts of values.
inline constexpr int kEndOfBlock = 96;
inline constexpr int kEscape = -64;
inline constexpr int kNotInTable = -128;
// Long codes start with ones. An escape takes these, and leaves the rest to a second table.
inline constexpr int kEscapeBits = 7;

// A symbol with its extra bits.
struct __attribute__((packed)) Symbol {
  static constexpr int kPerPeek = 3;
  static constexpr int kLongestInTable = Bits::kPeeked / kPerPeek;

  uint8_t length = 0;            // In bits.
  uint16_t delta = 0;            // Added to all its bits, it gives its value, modulo 2^16.
  int8_t advance = kNotInTable;  // The values that it stands for. All but the last are zero.

  // Modulo 2^16. `bits` start with the symbol.
  uint64_t value(uint64_t bits) const { return (bits >> (-length & 63)) + delta; }
};

struct Skip {
  static constexpr int kPerPeek = 4;
  static constexpr int kLongestInTable = 31;  // Any symbol.

  uint8_t length = 0;
  int8_t advance = kNotInTable;
};

// A symbol as the file has it, for progressive scans.
struct Plain {
  uint8_t length = 0;  // Of the code alone. 0 if there is none.
  uint8_t zeros = 0;
  uint8_t extra = 0;  // The bits of the value.
  uint8_t total = 0;  // length + extra
};

// It is indexed by the next kBits bits. The low bits of the entries' address are the shift that
// leaves those, which spares the inner loops an instruction and lets tables differ in size.
template <typename Entry, int kBits>
struct alignas(64) Table {
  std::array<char, 64 - kBits> padding{};
  std::array<Entry, size_t{1} << kBits> entries;
};

// Gives the entry for `bits` at each call. Compilers would otherwise work out its address once,
// which delays the loads of its fields.
template <typename Entry>
auto look_up(const Entry* entries, uint64_t bits) {
  return [entries,
          index = bits >> reinterpret_cast<uintptr_t>(entries) % 64]() mutable -> const Entry& {
    asm("" : "+r"(index));
    return entries[index];
  };
}

inline constexpr int kDcBits = 9;
inline constexpr int kAcBits = 11;
inline constexpr int kSeveralBits = 11;
inline constexpr int kSecondBits = 10;

class Code {
 public:
  explicit Code(bool dc) : dc_(dc) {}

  // The table that was last assigned, as the file has it. Empty if it was refused.
  std::string_view table() const { return table_; }
  // False for a table that libjpeg would refuse.
  bool assign(std::string_view table);

  // The symbol that `bits` start with, however long it is. Its length is 0 if there is none.
  Symbol read(uint64_t bits) const;
  Plain read_plain(uint64_t bits) const;

  void fill(std::span<Plain> entries) const;
  void fill(std::span<Symbol> entries) const;
  void fill(std::span<Skip> entries) const;
  // The second table, for what follows an escape.
  void fill_second(Table<Symbol, kSecondBits>& table) const;
  void fill_second(Table<Skip, kSecondBits>& table) const;
  // Each entry skips as many symbols as its index tells, up to the end of the block.
  void fill_with_several(Table<Skip, kSeveralBits>& table) const;

 private:
  static constexpr int kLongest = 16;

  // Over kLongest if `bits` start with no code.
  int length_of(uint64_t bits) const;
  Plain plain(uint32_t code, int length) const;
  // `code` has `length` bits, and `positive` is the bit after it.
  Symbol symbol(uint32_t code, int length, bool positive) const;
  template <typename Entry>
  void fill(std::span<Entry> entries, int ones) const;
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
