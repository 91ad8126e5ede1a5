// Decodes one scan of a progressive JPEG, a row of blocks at a time.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "image/jpeg/header.h"
#include "image/jpeg/huffman.h"

namespace pyshard::image::jpeg {

// The blocks of one row of MCUs. Those outside the crop keep only what later scans need in order to
// find their way through the bits: which of their values are not zero.
struct McuRow {
  const Frame* frame;
  int row;
  int left;  // The MCUs whose values are wanted.
  int right;
  int16_t* values;    // Of those MCUs, block after block.
  uint64_t* nonzero;  // Of all MCUs, block after block. Bit k is for value k in zigzag order.
};

// One thread reuses it from image to image.
class Scan {
 public:
  // Takes the scan's bytes from `rest` into `bits`. False if the fast path can't decode it.
  bool open(const ScanHeader& header, const Frame& frame, std::string_view& rest, Bits& bits,
            const Kernels& kernels);
  // Adds what the scan says of the next row of MCUs. False at anything irregular.
  bool decode(const McuRow& row, const Bits& bits);

 private:
  static constexpr int kTableBits = 10;

  struct Codes {
    Code code{false};
    std::array<Plain, 1 << kTableBits> table;

    Plain read(uint64_t bits) const {
      const Plain found = table[bits >> (64 - kTableBits)];
      return found.length != 0 ? found : code.read_plain(bits);
    }
  };

  class Reader;

  // Calls `take(reader, column)` for each unit of a row, and minds the restart intervals. A unit is
  // an MCU or, in a scan of one component, a block.
  template <typename Take>
  bool for_each_unit(const Bits& bits, Take take);
  // Calls `take(reader, i, values, nonzero)` for the row's blocks, where `i` counts the scan's
  // components, and `values` is null outside the crop.
  template <typename Take>
  bool for_each_block(const McuRow& row, const Bits& bits, Take take);

  bool take_dc(Reader& reader, int i, int16_t* values);
  bool take_ac(Reader& reader, int16_t* values, uint64_t& nonzero);
  bool refine_ac(Reader& reader, int16_t* values, uint64_t& nonzero);

  ScanHeader header_;
  std::array<Codes, kMostComponents> codes_;
  Size units_;
  uint64_t band_ = 0;

  size_t position_ = 0;
  size_t interval_ = 0;  // In Bits::bounds.
  int64_t units_to_restart_ = 0;
  uint32_t empty_blocks_ = 0;  // To come, which get no new values.
  std::array<int, kMostComponents> predictors_{};
};

}  // namespace pyshard::image::jpeg
