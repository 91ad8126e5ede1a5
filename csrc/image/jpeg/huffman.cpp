#include "image/jpeg/huffman.h"

#include <algorithm>
#include <bit>

#include "base/bytes.h"

namespace pyshard::image::jpeg {
namespace {

// As one number, which compilers fill with and add in vectors.
uint16_t packed_skip(Symbol symbol) {
  if (symbol.length > kMostBitsInTable) return 0;
  return std::bit_cast<uint16_t>(Skip{symbol.length, symbol.advance});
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

Symbol Code::symbol(uint32_t code, int length, bool positive) const {
  const int byte = static_cast<uint8_t>(table_[places_[length - 1] + static_cast<int>(code)]);
  const int zeros = byte >> 4;
  const int extra = byte & 15;
  const bool ends_block = !dc_ && extra == 0 && zeros != 15;
  const uint32_t bias = positive ? 0 : (1U << extra) - 1;
  return {static_cast<uint8_t>(length + extra),
          static_cast<uint8_t>(ends_block ? kEndOfBlock : zeros + 1),
          static_cast<uint16_t>(0 - (code << extra) - bias)};
}

Symbol Code::read(uint64_t bits) const {
  const auto first = static_cast<uint16_t>(bits >> (64 - kLongest));
  uint16_t length = 1;
#pragma GCC unroll 1
  for (const uint16_t limit : limits_) length += first >= limit ? 1 : 0;
  if (length > kLongest) return {};
  return symbol(first >> (kLongest - length), length, (bits << length) >> 63 != 0);
}

// In the order of their bits.
template <typename Visit>
void Code::for_each_code(int longest, Visit visit) const {
  uint32_t code = 0;
  for (int length = 1; length <= longest; ++length, code *= 2) {
    for (int n = static_cast<uint8_t>(table_[length - 1]); n > 0; --n) visit(code++, length);
  }
}

void Code::fill(DecodeTable& table) const {
  Symbol* out = table.data();
  for_each_code(kDecodeBits - 1, [&](uint32_t code, int length) {
    for (const bool positive : {false, true}) {
      const Symbol found = symbol(code, length, positive);
      out = std::fill_n(out, 1 << (kDecodeBits - 1 - length),
                        found.length > kMostBitsInTable ? Symbol{} : found);
    }
  });
  std::fill(out, table.data() + table.size(), Symbol{});
}

void Code::fill(SkipTable& table) const {
  Skip* out = table.data();
  for_each_code(kSkipBits, [&](uint32_t code, int length) {
    out = std::fill_n(out, 1 << (kSkipBits - length),
                      std::bit_cast<Skip>(packed_skip(symbol(code, length, true))));
  });
  std::fill(out, table.data() + table.size(), Skip{});
}

void Code::fill_with_several(SkipTable& table) const {
  // The table for indexes of w bits starts at 2^w. It adds a first symbol to narrower tables.
  std::array<uint16_t, 2 << kSkipBits> tables;
  for (int width = 1; width <= kSkipBits; ++width) {
    uint16_t* out = &tables[size_t{1} << width];
    uint16_t* const end = out + (1 << width);
    for_each_code(width, [&](uint32_t code, int length) {
      const Symbol first = symbol(code, length, true);
      const uint16_t alone = packed_skip(first);
      if (first.length >= width || first.advance >= kEndOfBlock) {
        out = std::fill_n(out, 1 << (width - length), alone);
        return;
      }
      const int count = 1 << (width - first.length);
      for (int extra = 0; extra < 1 << (first.length - length); ++extra, out += count) {
        for (int i = 0; i < count; ++i) {
          const auto both = static_cast<uint16_t>(alone + tables[count + i]);
          const bool fits =
              (both & 0xff) <= kMostBitsInTable && (both >> 8) % kEndOfBlock <= kMostSkipped;
          out[i] = fits ? both : alone;
        }
      }
    });
    std::fill(out, end, 0);
  }
  std::memcpy(table.data(), &tables[table.size()], sizeof table);
}

}  // namespace pyshard::image::jpeg
