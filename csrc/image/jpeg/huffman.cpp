#include "image/jpeg/huffman.h"

#include <algorithm>
#include <bit>

#include "base/bytes.h"

namespace pyshard::image::jpeg {
namespace {

// Fills as whole numbers, which compilers do in vectors.
template <typename Entry>
Entry* repeat(Entry* out, ptrdiff_t count, Entry entry) {
  const auto number =
      std::bit_cast<std::conditional_t<sizeof entry == 2, uint16_t, uint32_t>>(entry);
  for (ptrdiff_t i = 0; i < count; ++i)
    std::memcpy(static_cast<void*>(out + i), &number, sizeof number);
  return out + count;
}

// The entry for a symbol, of whose bits an escape has taken `ones`.
template <typename Entry>
Entry entry_for(Symbol symbol, int ones) {
  const auto length = static_cast<uint8_t>(symbol.length - ones);
  const int advance = ones == 0 ? symbol.advance : symbol.advance - kEscape;
  if (length > Entry::kLongestInTable || advance > INT8_MAX) return {};
  if constexpr (std::is_same_v<Entry, Skip>) {
    return {length, static_cast<int8_t>(advance)};
  } else {
    const auto delta = static_cast<uint16_t>(symbol.delta + (((1U << ones) - 1) << length));
    return {length, delta, static_cast<int8_t>(advance)};
  }
}

template <typename Entry>
void add_escapes(std::span<Entry> entries) {
  for (Entry& entry : entries.last(entries.size() >> kEscapeBits)) {
    if (entry.advance != kNotInTable) continue;
    entry.length = kEscapeBits;
    entry.advance = kEscape;
  }
}

}  // namespace

bool Code::assign(std::string_view table) {
  table_.clear();
  const uint8_t* bytes = unsigned_data(table);
  int code = 0;
  int place = kLongest;
  for (int length = 1; length <= kLongest; ++length, code *= 2) {
    places_[length - 1] = place - code;
    code += bytes[length - 1];
    place += bytes[length - 1];
    if (code >= 1 << length) return false;
    limits_[length - 1] = static_cast<uint16_t>(code << (kLongest - length));
  }
  if (dc_ && std::any_of(bytes + kLongest, bytes + place, [](int size) { return size > 15; })) {
    return false;
  }
  table_ = table;
  return true;
}

Plain Code::plain(uint32_t code, int length) const {
  const int byte = static_cast<uint8_t>(table_[places_[length - 1] + static_cast<int>(code)]);
  return {static_cast<uint8_t>(length), static_cast<uint8_t>(byte >> 4),
          static_cast<uint8_t>(byte & 15), static_cast<uint8_t>(length + (byte & 15))};
}

Symbol Code::symbol(uint32_t code, int length, bool positive) const {
  const Plain found = plain(code, length);
  const int zeros = found.zeros;
  const int extra = found.extra;
  const bool ends_block = !dc_ && extra == 0 && zeros != 15;
  const uint32_t bias = positive ? 0 : (1U << extra) - 1;
  return {static_cast<uint8_t>(length + extra), static_cast<uint16_t>(0 - (code << extra) - bias),
          static_cast<int8_t>(ends_block ? kEndOfBlock : zeros + 1)};
}

int Code::length_of(uint64_t bits) const {
  const auto first = static_cast<uint16_t>(bits >> (64 - kLongest));
  uint16_t length = 1;
#pragma GCC unroll 1
  for (const uint16_t limit : limits_) length += first >= limit ? 1 : 0;
  return length;
}

Symbol Code::read(uint64_t bits) const {
  const int length = length_of(bits);
  if (length > kLongest) return {};
  return symbol(bits >> (64 - length), length, (bits << length) >> 63 != 0);
}

Plain Code::read_plain(uint64_t bits) const {
  const int length = length_of(bits);
  return length > kLongest ? Plain{} : plain(bits >> (64 - length), length);
}

// In the order of their bits.
template <typename Visit>
void Code::for_each_code(int longest, Visit visit) const {
  uint32_t code = 0;
  for (int length = 1; length <= longest; ++length, code *= 2) {
    for (int n = static_cast<uint8_t>(table_[length - 1]); n > 0; --n) visit(code++, length);
  }
}

void Code::fill(std::span<Plain> entries) const {
  const int width = std::min(std::countr_zero(entries.size()), kLongest);
  Plain* out = entries.data();
  for_each_code(width, [&](uint32_t code, int length) {
    out = repeat(out, 1 << (width - length), plain(code, length));
  });
  repeat(out, entries.data() + entries.size() - out, Plain{});
}

// With the codes that start with so many ones.
template <typename Entry>
void Code::fill(std::span<Entry> entries, int ones) const {
  const int width = std::countr_zero(entries.size()) + ones;
  Entry* out = entries.data();
  for_each_code(std::min(width, kLongest), [&](uint32_t code, int length) {
    if (length <= ones || code >> (length - ones) != (1U << ones) - 1) return;
    const Symbol positive = symbol(code, length, true);
    const int count = 1 << (width - length);
    if (std::is_same_v<Entry, Skip> || positive.length == length) {
      out = repeat(out, count, entry_for<Entry>(positive, ones));
    } else if (count == 1) {  // The index lacks the sign.
      *out++ = {};
    } else {
      out = repeat(out, count / 2, entry_for<Entry>(symbol(code, length, false), ones));
      out = repeat(out, count / 2, entry_for<Entry>(positive, ones));
    }
  });
  repeat(out, entries.data() + entries.size() - out, Entry{});
  if (ones == 0 && !dc_) add_escapes(entries);
}

void Code::fill(std::span<Symbol> entries) const { fill(entries, 0); }
void Code::fill(std::span<Skip> entries) const { fill(entries, 0); }

void Code::fill_second(Table<Symbol, kSecondBits>& table) const {
  fill<Symbol>(table.entries, kEscapeBits);
}

void Code::fill_second(Table<Skip, kSecondBits>& table) const {
  fill<Skip>(table.entries, kEscapeBits);
}

void Code::fill_with_several(Table<Skip, kSeveralBits>& table) const {
  // The table for indexes of w bits starts at 2^w. It puts a first symbol before narrower tables.
  // Entries are numbers here, so that adding two joins them.
  constexpr int kLongestJoined = 15;  // So that a round seldom runs out of bits.
  constexpr auto kMissing = std::bit_cast<uint16_t>(Skip{});
  std::array<uint16_t, 2 << kSeveralBits> tables;
  for (int width = 1; width <= kSeveralBits; ++width) {
    const uint16_t missing = width == kSeveralBits ? kMissing : 0;
    uint16_t* out = &tables[size_t{1} << width];
    uint16_t* const end = out + (1 << width);
    for_each_code(width, [&](uint32_t code, int length) {
      const Symbol first = symbol(code, length, true);
      const auto alone = std::bit_cast<uint16_t>(Skip{first.length, first.advance});
      if (first.length >= width || first.advance > kMostSkipped) {
        out = repeat(out, 1 << (width - length), alone);
        return;
      }
      const int count = 1 << (width - first.length);
      for (int i = 0; i < count; ++i) {
        static_assert(kEndOfBlock % 32 == 0);
        const auto both = static_cast<uint16_t>(alone + tables[count + i]);
        const bool fits = (both & 0xff) <= kLongestJoined && (both >> 8) % 32 <= kMostSkipped;
        out[i] = fits ? both : alone;
      }
      const int all = 1 << (width - length);  // The first symbol's extra bits make no difference.
      for (int done = count; done < all; done *= 2) std::copy_n(out, done, out + done);
      out += all;
    });
    repeat(out, end - out, missing);
  }
  std::memcpy(static_cast<void*>(&table.entries), &tables[table.entries.size()],
              sizeof table.entries);
  add_escapes<Skip>(table.entries);
}

}  // namespace pyshard::image::jpeg
