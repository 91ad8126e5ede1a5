// Holds the JPEG fast path to libjpeg.
#pragma once

#include <cstring>
#include <memory>

#include "base/hash.h"
#include "fuzz/harnesses.h"
#include "image/codecs/codecs.h"
#include "image/jpeg/crop_reader.h"

namespace pyshard::test {

struct Crop {
  image::Rect region;
  int reduction = 1;
  int channels = 3;
};

inline Crop draw_crop(const image::jpeg::Frame& frame, Random& random) {
  Crop crop;
  crop.reduction = random.below(2) == 0 ? 1 : 2 << random.below(3);
  if (frame.component_count == 1 && random.below(2) == 0) crop.channels = 1;
  const auto draw_span = [&](int full, int& start, int& length) {
    const int size = divide_up(full, crop.reduction);
    start = random.below(3) == 0 ? 0 : random.below(size);
    length = random.below(3) == 0 ? size - start : 1 + random.below(size - start);
  };
  draw_span(frame.size.height, crop.region.top, crop.region.height);
  draw_span(frame.size.width, crop.region.left, crop.region.width);
  return crop;
}

// One for each CPU family's kernels. They are reused, as a thread reuses its own.
inline std::vector<std::unique_ptr<image::jpeg::CropReader>>& readers() {
  static auto all = [] {
    std::vector<std::unique_ptr<image::jpeg::CropReader>> made;
    for (const image::Kernels* kernels : image::available_kernels()) {
      made.push_back(std::make_unique<image::jpeg::CropReader>(*kernels));
    }
    return made;
  }();
  return all;
}

// Has just the room that a sink must have.
class PlanarImage final : public image::RowSink {
 public:
  explicit PlanarImage(image::Size size)
      : pitch_(round_up(size.width, 32)), levels_(3 * pitch_ * size.height) {}

  image::RgbRow next_row() override {
    return {&levels_.at(3 * pitch_ * rows_++), static_cast<ptrdiff_t>(pitch_)};
  }

  // A grey image stands for three equal channels.
  bool equals(const image::Pixels& pixels) const {
    bool equal = rows_ == pixels.size.height;
    for (int row = 0; row < 3 * rows_; ++row) {
      const uint8_t* planar = &levels_[row * pitch_];
      const uint8_t* interleaved = pixels.row(row / 3) + row % pixels.channels;
      for (int x = 0; x < pixels.size.width; ++x) {
        equal = equal && planar[x] == interleaved[x * pixels.channels];
      }
    }
    return equal;
  }

 private:
  size_t pitch_;
  std::vector<uint8_t> levels_;
  int rows_ = 0;
};

// False if the fast path gave up. Otherwise throws unless libjpeg gives the very same pixels.
inline bool decodes_as_libjpeg(image::jpeg::CropReader& reader, std::string_view jpeg,
                               const std::optional<image::jpeg::SeekTable>& table,
                               const Crop& crop) {
  using namespace image;
  std::array<Buffer, 2> buffers;
  const Pixels ours = Pixels::allocate(buffers[0], crop.region.size(), crop.channels);
  const jpeg::Frame frame = jpeg::read_frame(jpeg).value();
  if (!reader.decode(frame, table, crop.region, crop.reduction, ours)) {
    return false;
  }
  if (reader.kernels().planar != nullptr) {
    PlanarImage planar(ours.size);
    fuzz::expect(
        reader.decode(frame, table, crop.region, crop.reduction, &planar) && planar.equals(ours),
        "a sink gets the same pixels");
  }
  const DecodeOptions options{.channels = crop.channels, .background = {}};
  Pixels theirs;
  try {
    theirs = open_jpeg(jpeg, options)->decode(crop.region, crop.reduction, buffers[1]);
  } catch (const DataError&) {
    // libjpeg reads progressive scans to their ends, so that damage must lie below the crop.
    const Pixels all = Pixels::allocate(buffers[1], frame.size, crop.channels);
    if (!frame.progressive || reader.decode(frame, {}, Rect::all_of(all.size), 1, all)) throw;
    return true;
  }
  fuzz::expect(theirs.channels == ours.channels, "the channels are libjpeg's");
  for (int y = 0; y < ours.size.height; ++y) {
    fuzz::expect(std::memcmp(ours.row(y), theirs.row(y), ours.row_bytes()) == 0,
                 "the pixels are libjpeg's");
  }
  return true;
}

}  // namespace pyshard::test
