#include "image/codecs/registry.h"

#include <atomic>
#include <initializer_list>

#include "image/codecs/codecs.h"
#include "image/codecs/jpeg_check.h"
#include "image/codecs/png_chunks.h"

namespace pyshard::image {
namespace {

using Bytes = std::string_view;

struct Codec {
  const char* name;
  bool (*recognises)(Bytes bytes);
  std::unique_ptr<Decoder> (*open)(Bytes bytes, const DecodeOptions& options, Bytes seek_table);
  std::string (*version)();  // Null if the build has no library for it.
};

#ifdef PYSHARD_JPEG
constexpr auto kJpegVersion = jpeg_version;
#else
constexpr auto kJpegVersion = nullptr;
#endif

#ifdef PYSHARD_PNG
constexpr auto kPngVersion = png_version;
#else
constexpr auto kPngVersion = nullptr;
#endif

std::atomic<uint64_t> jpeg_count{0};

constexpr std::initializer_list<Codec> kCodecs = {
    {"jpeg", [](Bytes bytes) { return bytes.starts_with("\xff\xd8\xff"); },
     [](Bytes bytes, const DecodeOptions& options, Bytes seek_table) {
       jpeg_count.fetch_add(1, std::memory_order_relaxed);
       auto fast = fast_jpeg_enabled() ? open_fast_jpeg(bytes, options, seek_table) : nullptr;
       return fast ? std::move(fast) : open_jpeg(bytes, options);
     },
     kJpegVersion},
    {"png", [](Bytes bytes) { return bytes.starts_with("\x89PNG\r\n\x1a\n"); },
     [](Bytes bytes, const DecodeOptions& options, Bytes) { return open_png(bytes, options); },
     kPngVersion},
#ifdef PYSHARD_WEBP
    {"webp",
     [](Bytes bytes) {
       return bytes.size() >= 12 && bytes.starts_with("RIFF") && bytes.substr(8, 4) == "WEBP";
     },
     [](Bytes bytes, const DecodeOptions& options, Bytes) { return open_webp(bytes, options); },
     webp_version},
#endif
};

}  // namespace

std::unique_ptr<Decoder> open_image(std::string_view bytes, const DecodeOptions& options,
                                    std::string_view seek_table) {
  if (bytes.empty()) throw DataError("the image is empty");
  for (const Codec& codec : kCodecs) {
    if (codec.recognises(bytes)) return codec.open(bytes, options, seek_table);
  }
  return nullptr;
}

#ifndef PYSHARD_JPEG
std::unique_ptr<Decoder> open_jpeg(std::string_view bytes, const DecodeOptions& options) {
  return open_checked_jpeg(bytes, options);
}
#endif

#ifndef PYSHARD_PNG
std::unique_ptr<Decoder> open_png(std::string_view bytes, const DecodeOptions& /*options*/) {
  check_png_crcs(bytes);
  return nullptr;
}
#endif

uint64_t jpegs_opened() { return jpeg_count.load(std::memory_order_relaxed); }

std::map<std::string, std::string> codec_versions() {
  std::map<std::string, std::string> versions;
  for (const Codec& codec : kCodecs) {
    if (codec.version != nullptr) versions[codec.name] = codec.version();
  }
  return versions;
}

}  // namespace pyshard::image
