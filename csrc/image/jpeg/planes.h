// From blocks to pixels: the inverse DCT into a plane for each component, then upsampling and
// colour conversion. Only a few rows of MCUs are kept, so that they stay in the cache.
#pragma once

#include <array>

#include "image/jpeg/frame.h"
#include "image/kernels/kernels.h"

namespace pyshard::image::jpeg {

// One thread reuses it from image to image.
class Planes {
 public:
  static constexpr int kKeptRows = 8;  // Of MCUs.

  // Prepares for `region` of the image at 1/`reduction` of its size.
  void assign(const Frame& frame, Rect region, int reduction, const Kernels& kernels);
  // The MCUs that the region depends on.
  Rect mcus() const { return mcus_; }
  // The first and the last row of MCUs that row `y` of the reduced image depends on.
  int first_row_for(int y) const;
  int last_row_for(int y) const;

  // Takes the blocks of `count` MCUs, of which the first few may be left of mcus().
  // They replace those kKeptRows above. False if a block is beyond kLargestColumn.
  bool add(int row, int first_column, int count, const int16_t* values);
  // Writes the region's part of row `y`, and up to Buffer::kSlack bytes after it.
  void write_row(int y, int channels, uint8_t* out);
  // A row with planes needs the planar kernels.
  void write_row(int y, RgbRow out);

 private:
  struct Plane {
    alignas(32) std::array<int16_t, kBlockValues> quantisation;
    Size size;  // In the whole reduced image.
    int side;   // Of a block, in pixels.
    Size mcu;   // In pixels.
    ptrdiff_t stride;
    Buffer buffer;
    uint8_t* origin;  // Where the left edge of `mcus_` is.

    uint8_t* row(int y) const { return origin + (y & (kKeptRows * mcu.height - 1)) * stride; }
  };

  bool transform(const BlockRow& blocks) const;
  void extend_edges(int row, int first_column, int end_column) const;
  ChromaRows chroma_rows(int y) const;
  const uint8_t* doubled(const ChromaRows& rows, size_t c);

  const Frame* frame_ = nullptr;
  const Kernels* kernels_ = nullptr;
  Rect region_;
  Rect mcus_;
  Size upsampling_;        // 1 or 2 in each direction.
  bool smoothed_ = false;  // Otherwise upsampling repeats pixels.
  std::array<Plane, kMostComponents> planes_;
  std::array<Buffer, 2> upsampled_;
};

}  // namespace pyshard::image::jpeg
