// JPEG through libjpeg-turbo, with Pillow's settings. See Note [Error jumps].
// jpeg_check.cpp must have the same rules for damaged files.
#include <algorithm>
#include <cstdio>

// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "base/limits.h"
#include "image/codecs/codecs.h"
#include "image/codecs/jpeg_markers.h"

#define PYSHARD_QUOTE(token) #token
#define PYSHARD_QUOTE_VALUE(macro) PYSHARD_QUOTE(macro)

namespace pyshard::image {
namespace {

class JpegDecoder final : public Decoder {
 public:
  JpegDecoder(std::string_view bytes, const DecodeOptions& options)
      : bytes_(bytes), options_(options) {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = on_error;
    errors_.emit_message = on_message;
    progress_.progress_monitor = on_progress;
  }
  ~JpegDecoder() override { jpeg_destroy_decompress(&info_); }
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;

  // False for a kind of JPEG that this libjpeg lacks, and Pillow's may have.
  bool read_header() {
    try {
      jump_.guard([&] {
        jpeg_create_decompress(&info_);
        info_.progress = &progress_;
        jpeg_mem_src(&info_, unsigned_data(bytes_), bytes_.size());
        jpeg_read_header(&info_, TRUE);
      });
    } catch (const DataError&) {
      if (errors_.msg_code == JERR_SOF_UNSUPPORTED) return false;
      throw;
    }
    check_size(info_.image_height, info_.image_width, options_);
    const std::string_view scans = bytes_.substr(bytes_.size() - info_.src->bytes_in_buffer);
    ends_properly_ = has_end_marker(scans);
    if (!ends_properly_) info_.src->bytes_in_buffer = without_unwritten_tail(scans).size();
    return true;
  }

  Size size() const override {
    return {static_cast<int>(info_.image_height), static_cast<int>(info_.image_width)};
  }
  int orientation() const override {
    return options_.exif_orientation ? jpeg_orientation(bytes_) : 1;
  }
  int max_reduction() const override { return 8; }

  Pixels decode(Rect region, int reduction, Buffer& buffer) override {
    const bool grey = info_.num_components == 1 && options_.channels == 1;
    const bool inks = info_.num_components == 4;
    info_.out_color_space = inks ? JCS_CMYK : (grey ? JCS_GRAYSCALE : JCS_RGB);
    info_.scale_num = 1;
    info_.scale_denom = reduction;
    jump_.guard([&] { jpeg_start_decompress(&info_); });
    check_scans();

    const int left = narrow_to(region);
    const Pixels rows = Pixels::allocate(
        buffer, {region.height, static_cast<int>(info_.output_width)}, info_.output_components);
    jump_.guard([&] {
      // Skipping notices a cut too, since it has to parse the same bits.
      if (region.top > 0) jpeg_skip_scanlines(&info_, region.top);
      read_rows(rows);
    });
    if (!ends_properly_) read_to_end();
    const Pixels pixels = rows.crop({0, region.left - left, region.height, region.width});
    return inks ? cmyk_to_rgb(pixels) : pixels;
  }

 private:
  static JpegDecoder& self(j_common_ptr info) {
    return *static_cast<JpegDecoder*>(info->client_data);
  }

  [[noreturn]] static void on_error(j_common_ptr info) {
    if (info->err->msg_code == JERR_OUT_OF_MEMORY) self(info).jump_.fail_for_memory();
    std::array<char, JMSG_LENGTH_MAX> message{};
    info->err->format_message(info, message.data());
    self(info).jump_.fail(message.data());
  }

  // After these warnings libjpeg would go on with made-up pixels.
  static void on_message(j_common_ptr info, int level) {
    if (level >= 0) return;
    const int code = info->err->msg_code;
    if (code == JWRN_HIT_MARKER) self(info).jump_.fail("its data ends before the image does");
    if (code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC) on_error(info);
#ifdef D_ARITH_CODING_SUPPORTED
    if (code == JWRN_ARITH_BAD_CODE) on_error(info);
#endif
  }

  static void on_progress(j_common_ptr info) {
    JpegDecoder& decoder = self(info);
    if (decoder.info_.input_scan_number <= limits::kJpegScans) return;
    std::array<char, 64> message{};
    std::snprintf(message.data(), message.size(), "it is over the limit of %d progressive scans",
                  limits::kJpegScans);
    decoder.jump_.fail(message.data());
  }

  // Whether every component was in a scan and, if progressive, refined to its last bit.
  bool all_scans_seen() const {
    for (int c = 0; c < info_.num_components; ++c) {
      if (info_.comp_info[c].quant_table == nullptr) return false;
      if (info_.coef_bits != nullptr &&
          std::ranges::any_of(info_.coef_bits[c], [](int bits) { return bits != 0; })) {
        return false;
      }
    }
    return true;
  }

  // Cuts that libjpeg passes over in silence: between two scans, or in arithmetic coding.
  void check_scans() const {
    if (!ends_properly_ && (info_.arith_code != FALSE || !all_scans_seen())) {
      throw DataError("bad JPEG: its data ends before the image does");
    }
  }

  // Tells libjpeg to leave out columns, and returns the first one that it will still decode.
  int narrow_to(Rect region) {
    const int across = info_.max_h_samp_factor;
    const bool unusual_sampling = across > 2 || info_.max_v_samp_factor > 2;
    // libjpeg-turbo 2 misplaces such crops when it scales, and smooths unrefined ones differently.
    if ((unusual_sampling && info_.scale_denom > 1) || !all_scans_seen()) return 0;
    // Chroma is interpolated from its neighbours, and libjpeg takes a crop's edge for the image's.
    const int margin = across > 1 ? 3 * across : 0;
    const int right = std::min(region.right() + margin, static_cast<int>(info_.output_width));
    auto left = static_cast<JDIMENSION>(std::max(region.left - margin, 0));
    JDIMENSION width = right - left;
    jump_.guard([&] { jpeg_crop_scanline(&info_, &left, &width); });
    return static_cast<int>(left);
  }

  void read_rows(const Pixels& rows) {
    std::array<JSAMPROW, 16> pointers{};
    for (int y = 0; y < rows.size.height;) {
      const int count = std::min(static_cast<int>(pointers.size()), rows.size.height - y);
      for (int i = 0; i < count; ++i) pointers[i] = rows.row(y + i);
      const JDIMENSION read = jpeg_read_scanlines(&info_, pointers.data(), count);
      if (read == 0) jump_.fail("it has fewer rows than it claims");
      y += static_cast<int>(read);
    }
  }

  // Only the last row tells a file that lacks its end marker from one that is cut short.
  void read_to_end() {
    Buffer buffer;
    Pixels rest = Pixels::allocate(buffer, {1, static_cast<int>(info_.output_width)},
                                   info_.output_components);
    rest.stride = 0;
    rest.size.height = static_cast<int>(info_.output_height - info_.output_scanline);
    jump_.guard([&] { read_rows(rest); });
  }

  std::string_view bytes_;
  const DecodeOptions& options_;
  ErrorJump jump_{"JPEG"};
  jpeg_decompress_struct info_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  bool ends_properly_ = false;
};

}  // namespace

std::unique_ptr<Decoder> open_jpeg(std::string_view bytes, const DecodeOptions& options) {
  auto decoder = std::make_unique<JpegDecoder>(bytes, options);
  if (!decoder->read_header()) return nullptr;
  return decoder;
}

std::string jpeg_version() { return "libjpeg-turbo " PYSHARD_QUOTE_VALUE(LIBJPEG_TURBO_VERSION); }

}  // namespace pyshard::image
