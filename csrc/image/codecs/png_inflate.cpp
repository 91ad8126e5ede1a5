// Most symbols in a photograph are literals, and each table lookup has to wait for the one before.
// So one table entry holds as many literals as fit in its bits, up to three.
#include "image/codecs/png_inflate.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <memory>

#include "base/bytes.h"
#include "image/codecs/png_checksums.h"
#include "image/kernels/vectorize.h"

namespace pyshard::image {
namespace {

constexpr int kMaxCodeBits = 15;
constexpr int kEndOfBlock = 256;
constexpr int kFirstLength = 257;
constexpr int kLengthSymbols = 286;  // With the literals. The fixed code has two more, unused.
constexpr int kDistanceSymbols = 30;
constexpr int kNoSymbol = 511;

constexpr int kTableBits = 12;
constexpr int kDistanceBits = 8;
constexpr size_t kCopyBytes = 16;

constexpr uint64_t low_bits(uint64_t value, unsigned count) {
  return value & ((uint64_t{1} << count) - 1);
}

// A length or a distance is its symbol's base plus some extra bits from the stream.
struct Range {
  int base;
  int extra_bits;
};

constexpr Range length_range(int symbol) {
  const int index = symbol - kFirstLength;
  if (index == 28) return {258, 0};
  if (index < 4) return {3 + index, 0};
  const int extra_bits = index / 4 - 1;
  return {3 + ((4 + index % 4) << extra_bits), extra_bits};
}

constexpr Range distance_range(int symbol) {
  if (symbol < 2) return {1 + symbol, 0};
  const int extra_bits = symbol / 2 - 1;
  return {1 + ((2 + symbol % 2) << extra_bits), extra_bits};
}

// Reverses the order of the lowest `count` bits, of at most 16.
unsigned reversed(uint64_t bits, int count) {
  static constexpr auto kBytes = [] {
    std::array<uint8_t, 256> bytes{};
    for (int i = 1; i < 256; ++i) bytes[i] = bytes[i / 2] >> 1 | (i & 1) << 7;
    return bytes;
  }();
  return (kBytes[bits & 255] << 8 | kBytes[bits >> 8 & 255]) >> (16 - count);
}

// It runs on into the slack after the stream, so callers test `near_stream` between refills.
class BitReader {
 public:
  explicit BitReader(std::span<const uint8_t> bytes)
      : next_(bytes.data()), end_(bytes.data() + bytes.size()) {}

  // Afterwards, at least 56 bits are available.
  void refill() {
    bits_ |= load<uint64_t>(next_) << count_;
    next_ += 7 - count_ / 8;
    count_ |= 56;
  }

  uint64_t peek() const { return bits_; }

  void skip(unsigned count) {
    bits_ >>= count;
    count_ -= count;
  }

  int take(unsigned count) {
    const auto value = static_cast<int>(low_bits(bits_, count));
    skip(count);
    return value;
  }

  int take(Range range) { return range.base + take(range.extra_bits); }

  // Goes to a byte boundary and takes `count` bytes. Null if the stream is too short.
  const uint8_t* take_bytes(ptrdiff_t count) {
    const uint8_t* const first = next_ - count_ / 8;
    if (count > end_ - first) return nullptr;
    next_ = first + count;
    bits_ = count_ = 0;
    return first;
  }

  bool near_stream() const { return next_ < end_ + sizeof bits_; }
  bool within_stream() const { return next_ - count_ / 8 <= end_; }

 private:
  const uint8_t* next_;
  const uint8_t* end_;
  uint64_t bits_ = 0;
  uint64_t count_ = 0;
};

// A canonical Huffman code.
class Code {
 public:
  struct Word {
    uint16_t symbol;
    uint16_t bits;  // In the order of the stream.
  };

  // False unless the code is complete. As in zlib, a `sparse` code may instead have no word, or
  // one word of one bit.
  bool assign(std::span<const uint8_t> lengths, bool sparse) {
    std::array<int, kMaxCodeBits + 1> counts{};
    for (const uint8_t length : lengths) ++counts[length];
    std::array<int, kMaxCodeBits + 1> next{};
    int code = 0;
    for (int length = 1; length <= kMaxCodeBits; ++length) {
      next[length] = starts_[length];
      starts_[length + 1] = starts_[length] + counts[length];
      offsets_[length] = starts_[length] - 2 * code;
      code = 2 * code + counts[length];
      limits_[length] = code;
    }
    const int words = starts_.back();
    if (code != 1 << kMaxCodeBits && !(sparse && words <= 1 && words == counts[1])) return false;
    for (size_t symbol = 0; symbol < lengths.size(); ++symbol) {
      const int length = lengths[symbol];
      if (length == 0) continue;
      const int index = next[length]++;
      words_[index] = {static_cast<uint16_t>(symbol),
                       static_cast<uint16_t>(reversed(index - offsets_[length], length))};
    }
    return true;
  }

  // In the order of their symbols.
  std::span<const Word> words(int length) const {
    return {words_.data() + starts_[length], words_.data() + starts_[length + 1]};
  }

  // The slow way, for a word that is known to have at least `min_length` bits.
  int read(BitReader& reader, unsigned min_length) const {
    const auto bits = static_cast<int>(reversed(reader.peek(), kMaxCodeBits));
    for (unsigned length = min_length; length <= kMaxCodeBits; ++length) {
      const int code = bits >> (kMaxCodeBits - length);
      if (code >= limits_[length]) continue;
      reader.skip(length);
      return words_[code + offsets_[length]].symbol;
    }
    return kNoSymbol;
  }

 private:
  std::array<Word, kLengthSymbols + 2> words_{};
  // By length: the index of the first word, the end of the codes, and a word's index less its code.
  std::array<int, kMaxCodeBits + 2> starts_{};
  std::array<int, kMaxCodeBits + 1> limits_{};
  std::array<int, kMaxCodeBits + 1> offsets_{};
};

// A table entry. Its lowest 6 bits count the bits that it takes from the stream, and the next 2
// count its literals, which fill the other bytes. Without literals, the second byte is the size of
// a word, and the upper half is the base of that word's Range. A base of zero stands for any other
// symbol: that entry takes no bits, and its word may be longer than it says.
class Entry {
 public:
  Entry() = default;

  static Entry of_literal(int literal, int bits) { return Entry(literal << 8 | 1 << 6 | bits); }
  static Entry of_range(Range range, int bits) {
    return Entry(range.base << 16 | bits << 8 | (bits + range.extra_bits));
  }
  static Entry of_other(int min_bits) { return Entry(min_bits << 8); }

  // Both hold literals, and this one holds `count` of them.
  Entry followed_by(Entry next, int count) const {
    return Entry(value_ + (next.value_ & 255) + (next.literals() << 8 * (1 + count)));
  }

  unsigned bits() const { return value_ & 63; }
  bool has_literals() const { return (value_ & 0xc0) != 0; }
  unsigned literal_count() const { return (value_ & 255) >> 6; }
  uint32_t literals() const { return value_ >> 8; }
  unsigned word_bits() const { return value_ >> 8 & 255; }
  // The length or distance, from the stream's bits at the start of the word. Zero for `of_other`.
  size_t value(uint64_t stream) const {
    return (value_ >> 16) + (low_bits(stream, bits()) >> word_bits());
  }

 private:
  explicit Entry(uint32_t value) : value_(value) {}

  uint32_t value_;
};

// Fills a table that is indexed by the next `bits` bits of the stream. `add(length)` writes each
// entry that takes exactly `length` bits once, and doubling the table makes the other copies.
template <typename Add>
void fill_table(Entry* table, int bits, Add add) {
  table[0] = Entry::of_other(bits + 1);
  for (int length = 1; length <= bits; ++length) {
    const size_t half = size_t{1} << (length - 1);
    std::memcpy(table + half, table, half * sizeof(Entry));
    add(length);
  }
}

// May write up to 2 * kCopyBytes past the match.
void copy_match(uint8_t* out, size_t distance, size_t length) {
  using Bytes = uint8_t __attribute__((vector_size(kCopyBytes)));
  const auto put = [&](Bytes bytes, size_t advance) {
    std::memcpy(out, &bytes, kCopyBytes);
    out += advance;
  };
  const uint8_t* const end = out + length;
  if (distance >= std::min(length, kCopyBytes)) [[likely]] {
    put(load<Bytes>(out - distance), kCopyBytes);
    while (out < end) {
      put(load<Bytes>(out - distance), kCopyBytes);
      put(load<Bytes>(out - distance), kCopyBytes);
    }
    return;
  }
  // Repeats the pattern within a register, and advances by a whole number of periods.
  static constexpr auto kAdvances = [] {
    std::array<uint8_t, kCopyBytes> advances{};
    for (size_t i = 1; i < kCopyBytes; ++i) advances[i] = kCopyBytes / i * i;
    return advances;
  }();
  Bytes pattern = Bytes{} + out[-1];
  if (distance > 1) {
    auto wide = load<__uint128_t>(out - distance) & ((__uint128_t{1} << 8 * distance) - 1);
    for (size_t size = distance; size < kCopyBytes; size *= 2) wide |= wide << 8 * size;
    pattern = load<Bytes>(&wide);
  }
  const size_t advance = kAdvances[distance];
  while (out < end) {
    put(pattern, advance);
    put(pattern, advance);
  }
}

class Inflater {
 public:
  enum Result : uint8_t { kDamaged, kEnded, kOverflowed };

  Result run(BitReader& reader, std::span<uint8_t> out) {
    begin_ = out_ = out.data();
    end_ = begin_ + out.size();
    // A large table would take longer to fill than a small image takes to decode.
    table_bits_ = std::clamp(static_cast<int>(std::bit_width(out.size())) - 3, 8, kTableBits);
    has_fixed_codes_ = false;
    for (bool last = false; !last;) {
      if (!reader.near_stream()) return kDamaged;
      reader.refill();
      last = reader.take(1) != 0;
      const Result result = read_block(reader);
      if (result != kEnded) return result;
    }
    return out_ == end_ ? kEnded : kDamaged;
  }

 private:
  Result read_block(BitReader& reader) {
    const int type = reader.take(2);
    if (type == 0) return copy_stored(reader);
    if (type == 1) use_fixed_codes();
    if (type == 3 || (type == 2 && !read_codes(reader))) return kDamaged;
    Result result = kDamaged;
    vectorized([&] { result = decode(reader); });
    return result;
  }

  Result copy_stored(BitReader& reader) {
    const uint8_t* const header = reader.take_bytes(4);
    if (header == nullptr) return kDamaged;
    const ptrdiff_t size = load<uint16_t>(header);
    const uint8_t* const bytes = reader.take_bytes(size);
    if (bytes == nullptr || (size ^ load<uint16_t>(header + 2)) != 0xffff) return kDamaged;
    const ptrdiff_t room = end_ - out_;
    out_ = std::copy_n(bytes, std::min(size, room), out_);
    return size > room ? kOverflowed : kEnded;
  }

  void use_fixed_codes() {
    if (has_fixed_codes_) return;
    std::array<uint8_t, kLengthSymbols + 2> lengths;
    lengths.fill(8);
    std::fill(&lengths[144], &lengths[256], 9);
    std::fill(&lengths[256], &lengths[280], 7);
    std::array<uint8_t, kDistanceSymbols + 2> distances;
    distances.fill(5);
    has_fixed_codes_ = use_codes(lengths, distances);
  }

  bool read_codes(BitReader& reader) {
    static constexpr std::array<uint8_t, 19> kOrder{16, 17, 18, 0, 8,  7, 9,  6, 10, 5,
                                                    11, 4,  12, 3, 13, 2, 14, 1, 15};
    has_fixed_codes_ = false;
    const size_t length_count = kFirstLength + reader.take(5);
    const size_t distance_count = 1 + reader.take(5);
    if (length_count > kLengthSymbols || distance_count > kDistanceSymbols) return false;
    std::array<uint8_t, kOrder.size()> header_lengths{};
    for (int i = 0, count = 4 + reader.take(4); i < count; ++i) {
      reader.refill();
      header_lengths[kOrder[i]] = reader.take(3);
    }
    Code& header_code = length_code_;
    if (!header_code.assign(header_lengths, false)) return false;
    constexpr int kHeaderBits = 7;
    std::array<Entry, 1 << kHeaderBits> table;
    fill_table(table.data(), kHeaderBits, [&](int length) {
      for (const auto [symbol, code] : header_code.words(length)) {
        table[code] = Entry::of_literal(symbol, length);
      }
    });

    std::array<uint8_t, kLengthSymbols + kDistanceSymbols> lengths;
    const size_t count = length_count + distance_count;
    for (size_t i = 0; i < count;) {
      if (!reader.near_stream()) return false;
      reader.refill();
      const Entry entry = table[low_bits(reader.peek(), kHeaderBits)];
      const uint32_t symbol = entry.literals();
      reader.skip(entry.bits());
      if (symbol <= kMaxCodeBits) {
        lengths[i++] = symbol;
        continue;
      }
      const bool repeats_last = symbol == 16;
      const size_t run = symbol == 18 ? 11 + reader.take(7) : 3 + reader.take(repeats_last ? 2 : 3);
      if (run > count - i || (repeats_last && i == 0)) return false;
      std::memset(&lengths[i], repeats_last ? lengths[i - 1] : 0, run);
      i += run;
    }
    return lengths[kEndOfBlock] != 0 &&
           use_codes({lengths.data(), length_count}, {&lengths[length_count], distance_count});
  }

  bool use_codes(std::span<const uint8_t> lengths, std::span<const uint8_t> distances) {
    if (!length_code_.assign(lengths, true) || !distance_code_.assign(distances, true)) {
      return false;
    }
    fill_lengths();
    fill_table(distances_.data(), kDistanceBits, [&](int bits) {
      for (const auto [symbol, code] : distance_code_.words(bits)) {
        distances_[code] = symbol < kDistanceSymbols ? Entry::of_range(distance_range(symbol), bits)
                                                     : Entry::of_other(bits);
      }
    });
    return true;
  }

  void fill_lengths() {
    // The entries of one literal and of two. Those of n bits start at `starts[n]`.
    struct List {
      Sequence* items;
      std::array<int, kTableBits + 2> starts{};

      std::span<Sequence> of(int bits) const {
        return {items + starts[bits], items + starts[bits + 1]};
      }
    };
    List singles{singles_.data()};
    List pairs{pairs_.data()};
    fill_table(lengths_.data(), table_bits_, [&](int bits) {
      int single_count = singles.starts[bits];
      for (const auto [symbol, code] : length_code_.words(bits)) {
        if (symbol < kEndOfBlock) {
          lengths_[code] = Entry::of_literal(symbol, bits);
          singles.items[single_count++] = {code, lengths_[code]};
        } else if (symbol == kEndOfBlock || symbol >= kLengthSymbols) {
          lengths_[code] = Entry::of_other(bits);
        } else {
          lengths_[code] = Entry::of_range(length_range(symbol), bits);
        }
      }
      int pair_count = pairs.starts[bits];
      for (int head_bits = 1; head_bits < bits; ++head_bits) {
        for (const Sequence last : singles.of(bits - head_bits)) {
          const auto extended = [&](Sequence head, int count) {
            const Sequence both{head.code | last.code << head_bits,
                                head.entry.followed_by(last.entry, count)};
            lengths_[both.code] = both.entry;
            return both;
          };
          for (const Sequence head : singles.of(head_bits)) {
            pairs.items[pair_count++] = extended(head, 1);
          }
          for (const Sequence head : pairs.of(head_bits)) extended(head, 2);
        }
      }
      singles.starts[bits + 1] = single_count;
      pairs.starts[bits + 1] = pair_count;
    });
  }

  // Decodes the symbols of one block.
  Result decode(BitReader& shared_reader) {
    // Local copies stay in registers, although the stores of bytes might alias anything.
    BitReader reader = shared_reader;
    uint8_t* out = out_;
    const uint8_t* const begin = begin_;
    const uint8_t* const end = end_;
    const uint64_t mask = low_bits(~uint64_t{0}, table_bits_);

    reader.refill();
    Entry entry = lengths_[reader.peek() & mask];
    while (out <= end && reader.near_stream()) {
      // A refill gives 64 bits to peek at: enough for four entries and the lookup after them.
      reader.refill();
      Entry current;
      uint64_t bits = 0;
      const auto take_literals = [&] {
        current = entry;
        bits = reader.peek();
        reader.skip(current.bits());
        entry = lengths_[reader.peek() & mask];
        if (!current.has_literals()) [[unlikely]]
          return false;
        const uint32_t literals = current.literals();
        std::memcpy(out, &literals, sizeof literals);
        out += current.literal_count();
        return true;
      };
      // NOLINTNEXTLINE(misc-redundant-expression): each call takes more bits.
      if (take_literals() && take_literals() && take_literals() && take_literals()) continue;

      size_t length = current.value(bits);
      reader.refill();
      if (length == 0) [[unlikely]] {
        const int symbol = length_code_.read(reader, current.word_bits());
        if (symbol < kEndOfBlock) {
          *out++ = symbol;
          entry = lengths_[reader.peek() & mask];
          continue;
        }
        if (symbol == kEndOfBlock) {
          if (out > end) break;
          shared_reader = reader;
          out_ = out;
          return kEnded;
        }
        if (symbol >= kLengthSymbols) return kDamaged;
        length = reader.take(length_range(symbol));
      }
      const Entry distance_entry = distances_[low_bits(reader.peek(), kDistanceBits)];
      size_t distance = distance_entry.value(reader.peek());
      reader.skip(distance_entry.bits());
      if (distance == 0) [[unlikely]] {
        const int symbol = distance_code_.read(reader, distance_entry.word_bits());
        if (symbol >= kDistanceSymbols) return kDamaged;
        distance = reader.take(distance_range(symbol));
      }
      entry = lengths_[reader.peek() & mask];
      if (distance > static_cast<size_t>(out - begin)) return kDamaged;
      copy_match(out, distance, length);
      out += length;
    }
    return out > end && reader.within_stream() ? kOverflowed : kDamaged;
  }

  struct Sequence {
    uint32_t code;
    Entry entry;
  };

  std::array<Entry, 1 << kTableBits> lengths_;  // With the literals.
  std::array<Entry, 1 << kDistanceBits> distances_;
  std::array<Sequence, kEndOfBlock> singles_;
  std::array<Sequence, 1 << kTableBits> pairs_;  // No pair's code is the start of another's.
  Code length_code_;
  Code distance_code_;
  int table_bits_ = 0;
  bool has_fixed_codes_ = false;
  uint8_t* begin_ = nullptr;
  uint8_t* out_ = nullptr;  // Never past `end_`.
  uint8_t* end_ = nullptr;
};

Inflater::Result inflate(BitReader& reader, std::span<uint8_t> out) {
  // Deflate, a window of at most 32 KiB, no dictionary, and the header's own check.
  const uint8_t* const header = reader.take_bytes(2);
  if (header == nullptr || (header[0] & 0x8f) != 8 || (header[1] & 0x20) != 0 ||
      (header[0] << 8 | header[1]) % 31 != 0) {
    return Inflater::kDamaged;
  }
  thread_local const auto inflater = std::make_unique<Inflater>();
  return inflater->run(reader, out);
}

}  // namespace

bool inflate_start(std::span<const uint8_t> stream, std::span<uint8_t> out) {
  BitReader reader(stream);
  return inflate(reader, out) == Inflater::kOverflowed;
}

bool inflate_all(std::span<const uint8_t> stream, std::span<uint8_t> out) {
  BitReader reader(stream);
  if (inflate(reader, out) != Inflater::kEnded) return false;
  const uint8_t* const checksum = reader.take_bytes(4);
  return checksum != nullptr && __builtin_bswap32(load<uint32_t>(checksum)) == adler32_of(out);
}

}  // namespace pyshard::image
