#include "image/jpeg/scan.h"

#include <bit>
#include <cstring>

#include "image/kernels/vectorize.h"

namespace pyshard::image::jpeg {
namespace {

constexpr int kSixteenZeros = 15;   // With no value. Fewer end the band, in some number of blocks.
constexpr int kMostValueBits = 12;  // More than any picture needs, and too few to overflow.

// The value that `count` bits stand for, from 1. Those that start with a zero are negative.
int value_of(uint64_t bits, int count) {
  const auto plain = static_cast<int>(bits >> (64 - count));
  const auto is_negative = static_cast<int>(static_cast<int64_t>(~bits) >> 63);
  return plain - (((1 << count) - 1) & is_negative);
}

// The places of a byte's ones, a byte each.
constexpr auto kPlacesOfOnes = [] {
  std::array<uint64_t, 256> places{};
  for (size_t byte = 0; byte < places.size(); ++byte) {
    for (int bit = 7; bit >= 0; --bit) {
      if ((byte >> bit & 1) != 0) places[byte] = places[byte] << 8 | bit;
    }
  }
  return places;
}();

// Writes the places of the ones in `mask`, and up to 8 bytes more.
void list_ones(uint64_t mask, uint8_t* out) {
#pragma GCC unroll 8
  for (uint64_t i = 0; i < 8; ++i) {
    const auto byte = static_cast<uint8_t>(mask >> 8 * i);
    const uint64_t places = kPlacesOfOnes[byte] + i * 0x0808080808080808;
    std::memcpy(out, &places, sizeof places);
    out += std::popcount(byte);
  }
}

}  // namespace

// It tops up without a branch, and without making the next look-up wait for memory.
class Scan::Reader {
 public:
  static constexpr int kFilled = 56;

  Reader(const uint8_t* data, size_t position) : next_(data + position / 8) {
    fill();
    skip(position % 8);
  }

  void fill() {
    bits_ |= __builtin_bswap64(load<uint64_t>(next_)) >> count_;
    next_ += (63 - count_) / 8;
    count_ |= kFilled;
  }
  uint64_t bits() const { return bits_; }
  void skip(size_t count) {
    bits_ <<= count;
    count_ -= count;
  }
  uint64_t take(size_t count) {
    const uint64_t taken = bits_ >> 1 >> (63 - count);
    skip(count);
    return taken;
  }
  // Appends up to 63 bits to `earlier`. At most 17 may have been taken since the last `fill`.
  uint64_t take_after(uint64_t earlier, size_t count) {
    constexpr size_t kAtOnce = 32;
    if (count > kAtOnce) [[unlikely]] {
      earlier = earlier << kAtOnce | take(kAtOnce);
      count -= kAtOnce;
      fill();
    }
    return earlier << count | take(count);
  }
  size_t position(const uint8_t* data) const { return (next_ - data) * 8 - count_; }

 private:
  const uint8_t* next_;
  uint64_t bits_ = 0;
  size_t count_ = 0;
};

bool Scan::open(const ScanHeader& header, const Frame& frame, std::string_view& rest, Bits& bits,
                const Kernels& kernels) {
  header_ = header;
  const bool dc = header.first == 0;
  for (int i = 0; i < header.count && (!dc || header.earlier_shift == 0); ++i) {
    const std::string_view table = dc ? header.tables[i].dc : header.tables[i].ac;
    Codes& codes = codes_[i];
    codes.code = Code(dc);
    if (table.empty() || !codes.code.assign(table)) return false;
    codes.code.fill(codes.table);
  }
  const bool luma_alone = header.count == 1 && header.components[0] == 0;
  units_ = luma_alone ? Size{divide_up(frame.size.height, kBlockSide),
                             divide_up(frame.size.width, kBlockSide)}
                      : frame.mcus;
  band_ = ~uint64_t{0} >> (63 - header.last) >> header.first << header.first;
  position_ = bits.size();
  interval_ = bits.bounds().size() - 1;
  units_to_restart_ = header.restart_interval == 0 ? units_.area() : header.restart_interval;
  empty_blocks_ = 0;
  predictors_ = {};
  return bits.append(rest, units_.area(), header.restart_interval, kernels);
}

template <typename Take>
bool Scan::for_each_unit(const Bits& bits, Take take) {
  const uint8_t* const data = bits.data();
  for (int column = 0; column < units_.width;) {
    if (units_to_restart_ == 0) {
      // An interval's blocks must end in its last byte.
      if (position_ + 8 <= bits.bounds()[++interval_]) return false;
      position_ = bits.bounds()[interval_];
      units_to_restart_ = header_.restart_interval;
      empty_blocks_ = 0;
      predictors_ = {};
    }
    const size_t bound = bits.bounds()[interval_ + 1];
    const auto end = static_cast<int>(std::min<int64_t>(column + units_to_restart_, units_.width));
    units_to_restart_ -= end - column;
    Reader reader(data, position_);
    for (; column < end; ++column) {
      if (!take(reader, column) || reader.position(data) > bound) return false;
    }
    position_ = reader.position(data);
  }
  return true;
}

template <typename Take>
bool Scan::for_each_block(const McuRow& row, const Bits& bits, Take take) {
  const Frame& frame = *row.frame;
  const ptrdiff_t blocks = frame.blocks();
  const auto take_block = [&take, row, blocks](Reader& reader, int i, int mcu, int block) {
    const bool wanted = mcu >= row.left && mcu < row.right;
    int16_t* values =
        wanted ? row.values + ((mcu - row.left) * blocks + block) * kBlockValues : nullptr;
    return take(reader, i, values, row.nonzero[mcu * blocks + block]);
  };
  const auto first_block_of = [&](int c) { return c == 0 ? 0 : frame.luma_blocks() + c - 1; };

  if (header_.count > 1) {
    return for_each_unit(bits, [&](Reader& reader, int mcu) {
      for (int i = 0; i < header_.count; ++i) {
        const int c = header_.components[i];
        for (int block = first_block_of(c); block < first_block_of(c + 1); ++block) {
          if (!take_block(reader, i, mcu, block)) return false;
        }
      }
      return true;
    });
  }
  const int c = header_.components[0];
  const Size mcu = c == 0 ? frame.luma : Size{1, 1};
  const int halving = mcu.width - 1;
  for (int y = 0; y < mcu.height && row.row * mcu.height + y < units_.height; ++y) {
    const int first = first_block_of(c) + y * mcu.width;
    if (!for_each_unit(bits, [&](Reader& reader, int x) {
          return take_block(reader, 0, x >> halving, first + (x & halving));
        })) {
      return false;
    }
  }
  return true;
}

bool Scan::take_dc(Reader& reader, int i, int16_t* values) {
  reader.fill();
  const Plain symbol = codes_[i].read(reader.bits());
  if (symbol.length == 0) return false;
  const uint64_t bits = reader.bits() << symbol.length;
  predictors_[i] += symbol.extra == 0 ? 0 : value_of(bits, symbol.extra);
  reader.skip(symbol.total);
  const int value = predictors_[i] * (1 << header_.shift);
  if (values != nullptr) values[0] = static_cast<int16_t>(value);
  return std::abs(value) < 1 << kMostValueBits;
}

bool Scan::take_ac(Reader& reader, int16_t* values, uint64_t& nonzero) {
  if (empty_blocks_ > 0) {
    --empty_blocks_;
    return true;
  }
  const int last = header_.last;
  const int shift = header_.shift;
  uint64_t found = 0;
  int widths = 0;
  int k = header_.first;
  do {
    reader.fill();
    const Plain symbol = codes_[0].read(reader.bits());
    k += symbol.zeros;
    if (symbol.extra == 0) {
      if (symbol.length == 0) return false;
      reader.skip(symbol.length);
      if (symbol.zeros == kSixteenZeros) continue;
      empty_blocks_ = (1U << symbol.zeros) - 1 + reader.take(symbol.zeros);
      break;
    }
    if (k > last) return false;
    found |= uint64_t{1} << k;
    widths |= 1 << symbol.extra;
    if (values != nullptr) {
      values[kPlaceOfValue[k]] = static_cast<int16_t>(
          value_of(reader.bits() << symbol.length, symbol.extra) * (1 << shift));
    }
    reader.skip(symbol.total);
  } while (++k <= last);
  nonzero |= found;
  return widths << shift < 2 << kMostValueBits;
}

// A symbol tells how many zeros to pass before a new value of 1 or -1. Each older value on the way
// gets one more bit. With a list of the zeros, that takes no loop.
bool Scan::refine_ac(Reader& reader, int16_t* values, uint64_t& nonzero) {
  const uint64_t older = nonzero & band_;
  const int last = header_.last;
  const int one = 1 << header_.shift;
  uint64_t corrections = 0;
  int corrected = 0;
  if (empty_blocks_ > 0) {
    --empty_blocks_;
  } else {
    std::array<uint8_t, kBlockValues + 8> zeros;
    list_ones(band_ & ~older, zeros.data());
    const int zero_count = std::popcount(band_ & ~older);
    uint64_t found = 0;
    int zero = 0;
    int k = header_.first;
    do {
      reader.fill();
      const Plain symbol = codes_[0].read(reader.bits());
      if (symbol.extra != 1) {
        if (symbol.length == 0 || symbol.extra != 0) return false;
        if (symbol.zeros != kSixteenZeros) {
          reader.skip(symbol.length);
          empty_blocks_ = (1U << symbol.zeros) - 1 + reader.take(symbol.zeros);
          break;
        }
      }
      zero += symbol.zeros;
      if (zero >= zero_count) return false;
      const int passed = k + symbol.zeros;
      k = zeros[zero++];
      found |= uint64_t{symbol.extra} << k;
      if (values != nullptr) {
        const auto sign = static_cast<int>(reader.bits() << symbol.length >> 63) * 2 - 1;
        values[kPlaceOfValue[k]] = static_cast<int16_t>(sign * one * symbol.extra);
      }
      reader.skip(symbol.total);
      corrections = reader.take_after(corrections, k - passed);
    } while (++k <= last);
    // `k` has passed `zero` zeros, and those of the symbol that ended the band are not among them.
    corrected = k - header_.first - zero;
    nonzero |= found;
  }
  reader.fill();
  const int count = std::popcount(older);
  corrections = reader.take_after(corrections, count - corrected);
  if (values == nullptr || corrections == 0) return true;

  std::array<uint8_t, kBlockValues + 8> places;
  list_ones(older, places.data());
  for (; corrections != 0; corrections &= corrections - 1) {
    int16_t& value = values[kPlaceOfValue[places[count - 1 - std::countr_zero(corrections)]]];
    value = static_cast<int16_t>(value + (value >> 15 | 1) * one);
  }
  return true;
}

bool Scan::decode(const McuRow& row, const Bits& bits) {
  bool good = false;
  const auto run = [&](auto take) { vectorized([&] { good = for_each_block(row, bits, take); }); };
  const bool refines = header_.earlier_shift != 0;
  if (header_.first == 0 && refines) {
    run([shift = header_.shift](Reader& reader, int, int16_t* values, uint64_t&) {
      reader.fill();
      const auto bit = static_cast<int>(reader.take(1));
      if (values != nullptr) values[0] = static_cast<int16_t>(values[0] | bit << shift);
      return true;
    });
  } else if (header_.first == 0) {
    run([this](Reader& reader, int i, int16_t* values, uint64_t&) {
      return take_dc(reader, i, values);
    });
  } else if (refines) {
    run([this](Reader& reader, int, int16_t* values, uint64_t& nonzero) {
      return values == nullptr ? refine_ac(reader, nullptr, nonzero)
                               : refine_ac(reader, values, nonzero);
    });
  } else {
    run([this](Reader& reader, int, int16_t* values, uint64_t& nonzero) {
      return values == nullptr ? take_ac(reader, nullptr, nonzero)
                               : take_ac(reader, values, nonzero);
    });
  }
  return good;
}

}  // namespace pyshard::image::jpeg
