// The header of a JPEG that the fast path can decode. docs/explanation/jpeg.md explains the whole
// path.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "image/core/pixels.h"
#include "image/kernels/dct.h"

namespace pyshard::image::jpeg {

inline constexpr int kMostComponents = 3;
inline constexpr int kMostBlocks = 6;  // In one MCU.

// Each table is as the file has it. A Huffman table is 16 counts, and then the symbols.
struct Component {
  std::string_view quantisation;
  std::string_view dc;
  std::string_view ac;

  bool coded_like(const Component& other) const { return dc == other.dc && ac == other.ac; }
};

// It points into the file.
struct Frame {
  Size size;
  int component_count = 0;  // Grey, or YCbCr.
  std::array<Component, kMostComponents> components;
  Size luma;                 // The first component's blocks in an MCU. Each other one has one.
  Size mcus;                 // Those of the image.
  int restart_interval = 0;  // In MCUs. 0 if there is none.
  int rows_together = 1;     // Of MCUs, that libjpeg reads in one go.
  bool progressive = false;  // Then each scan has Huffman tables of its own.
  std::string_view file;
  std::string_view scan;  // From the first coded byte to the end of the file.

  int luma_blocks() const { return luma.height * luma.width; }
  int blocks() const { return luma_blocks() + component_count - 1; }
  int component_of(int block) const { return std::max(block - luma_blocks() + 1, 0); }
};

// Nothing for any other kind of JPEG, and for anything irregular. Any bytes are safe.
std::optional<Frame> read_frame(std::string_view jpeg);

}  // namespace pyshard::image::jpeg
