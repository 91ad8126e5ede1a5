#include "image/codecs/registry.h"

#include <initializer_list>

#include "image/codecs/codecs.h"

namespace pyshard::image {
namespace {

using Bytes = std::string_view;

struct Codec {
  const char* name;
  bool (*recognises)(Bytes bytes);
  std::unique_ptr<Decoder> (*open)(Bytes bytes, const DecodeOptions& options, Bytes seek_table);
  std::string (*version)();
};

constexpr std::initializer_list<Codec> kCodecs = {
#ifdef PYSHARD_JPEG
    {"jpeg", [](Bytes bytes) { return bytes.starts_with("\xff\xd8\xff"); },
     [](Bytes bytes, const DecodeOptions& options, Bytes seek_table) {
       auto fast = fast_jpeg_enabled() ? open_fast_jpeg(bytes, options, seek_table) : nullptr;
       return fast ? std::move(fast) : open_jpeg(bytes, options);
     },
     jpeg_version},
#endif
#ifdef PYSHARD_PNG
    {"png", [](Bytes bytes) { return bytes.starts_with("\x89PNG\r\n\x1a\n"); },
     [](Bytes bytes, const DecodeOptions& options, Bytes) { return open_png(bytes, options); },
     png_version},
#endif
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

#ifndef PYSHARD_JPEG  // The fast path needs libjpeg behind it.
std::string make_seek_table(std::string_view /*bytes*/) { return {}; }
bool fast_jpeg_enabled() { return false; }
#endif

std::map<std::string, std::string> codec_versions() {
  std::map<std::string, std::string> versions;
  for (const Codec& codec : kCodecs) versions[codec.name] = codec.version();
  return versions;
}

}  // namespace pyshard::image
