// Puts the fast path in front of `open_jpeg`, which takes over wherever that gives up.
#include "image/codecs/fast_jpeg.h"

#include <cstdlib>
#include <stdexcept>

#include "image/codecs/codecs.h"
#include "image/codecs/jpeg_markers.h"
#include "image/jpeg/crop_reader.h"

namespace pyshard::image {
namespace {

jpeg::CropReader& this_threads_reader() {
  thread_local const auto reader = std::make_unique<jpeg::CropReader>(kernels());
  return *reader;
}

class FastJpegDecoder final : public Decoder {
 public:
  FastJpegDecoder(std::string_view bytes, const jpeg::Frame& frame, const DecodeOptions& options,
                  std::string_view seek_table)
      : bytes_(bytes),
        frame_(frame),
        options_(options),
        table_(jpeg::SeekTable::open(seek_table, bytes, frame)) {}

  Size size() const override { return frame_.size; }
  int orientation() const override {
    return options_.exif_orientation ? jpeg_orientation(bytes_) : 1;
  }
  int max_reduction() const override { return 8; }
  bool has_seek_table() const override { return table_.has_value(); }
  void make_seek_table(std::string& out) override { new_table_ = &out; }

  bool gives_rows() const override { return true; }
  bool decode_rows(Rect region, int reduction, RowSink& sink) override {
    return read(region, reduction, &sink);
  }

  Pixels decode(Rect region, int reduction, Buffer& buffer) override {
    const int channels = frame_.component_count == 1 ? options_.channels : 3;
    const Pixels pixels = Pixels::allocate(buffer, region.size(), channels);
    if (read(region, reduction, pixels)) return pixels;
    const auto reference = open_jpeg(bytes_, options_);
    if (!reference) throw DataError("bad JPEG: libjpeg does not support its kind");
    return reference->decode(region, reduction, buffer);
  }

 private:
  // Once it has given up, it does not try again.
  bool read(Rect region, int reduction, const jpeg::Destination& out) {
    gave_up_ = gave_up_ ||
               !this_threads_reader().decode(frame_, table_, region, reduction, out, new_table_);
    return !gave_up_;
  }

  std::string_view bytes_;
  jpeg::Frame frame_;
  const DecodeOptions& options_;
  std::optional<jpeg::SeekTable> table_;
  std::string* new_table_ = nullptr;
  bool gave_up_ = false;
};

bool choose_fast_path() {
  const char* set = std::getenv("PYSHARD_FAST_JPEG");
  const std::string wanted = set == nullptr ? "" : set;
  if (wanted == "0" || wanted == "1") return wanted == "1";
  if (!wanted.empty()) {
    throw std::invalid_argument("PYSHARD_FAST_JPEG=" + wanted + " must be 0 or 1, or be unset");
  }
  return available_kernels().size() > 1;  // Without SIMD kernels, libjpeg's own are faster.
}

}  // namespace

bool fast_jpeg_enabled() {
  static const bool enabled = choose_fast_path();
  return enabled;
}

std::unique_ptr<Decoder> open_fast_jpeg(std::string_view bytes, const DecodeOptions& options,
                                        std::string_view seek_table) {
  const auto frame = jpeg::read_frame(bytes);
  if (!frame) return nullptr;
  check_size(frame->size.height, frame->size.width, options);
  return std::make_unique<FastJpegDecoder>(bytes, *frame, options, seek_table);
}

std::string make_seek_table(std::string_view bytes) {
  const auto frame = jpeg::read_frame(bytes);
  return frame ? this_threads_reader().make_seek_table(bytes, *frame) : std::string();
}

}  // namespace pyshard::image
