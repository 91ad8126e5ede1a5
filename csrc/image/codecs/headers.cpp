#include "image/codecs/headers.h"

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "base/bytes.h"
#include "image/codecs/jpeg_markers.h"
#include "image/core/orientation.h"

namespace pyshard::image {
namespace {

using namespace std::string_view_literals;

uint32_t big16(std::string_view bytes, size_t at) {
  return __builtin_bswap16(load<uint16_t>(&bytes[at]));
}

uint32_t big32(std::string_view bytes, size_t at) {
  return __builtin_bswap32(load<uint32_t>(&bytes[at]));
}

std::optional<Size> size_of(uint32_t height, uint32_t width) {
  if (height == 0 || width == 0 || height > INT32_MAX || width > INT32_MAX) return std::nullopt;
  return Size{static_cast<int>(height), static_cast<int>(width)};
}

std::optional<Size> jpeg_size(std::string_view head, bool upright) {
  constexpr uint8_t kStartOfScan = 0xda;
  std::optional<Size> size;
  for (size_t at = 2; at + 9 <= head.size() && head[at] == '\xff';) {
    const auto marker = static_cast<uint8_t>(head[at + 1]);
    if (marker == 0xff) {
      ++at;
      continue;
    }
    if (marker == kStartOfScan && size) {
      return Orientation(jpeg_orientation(head.substr(0, at))).shown(*size);
    }
    if (marker < 0xc0 || (marker >= 0xd0 && marker <= kStartOfScan)) break;
    if (marker < 0xd0 && marker != 0xc4 && marker != 0xc8 && marker != 0xcc) {  // A frame.
      size = size_of(big16(head, at + 5), big16(head, at + 7));
      if (!upright) return size;
    }
    at += 2 + big16(head, at + 2);
  }
  return std::nullopt;
}

std::optional<Size> webp_size(std::string_view head) {
  const std::string_view kind = head.substr(12, 4);
  const auto bits = [&](size_t at, int first, int count) {
    return load<uint32_t>(&head[at]) >> first & ((1U << count) - 1);
  };
  if (kind == "VP8X") return size_of(bits(26, 8, 24) + 1, bits(24, 0, 24) + 1);
  if (kind == "VP8L" && head[20] == '\x2f') {
    return size_of(bits(21, 14, 14) + 1, bits(21, 0, 14) + 1);
  }
  if (kind == "VP8 " && head.substr(23, 3) == "\x9d\x01\x2a") {
    return size_of(bits(26, 16, 14), bits(26, 0, 14));
  }
  return std::nullopt;
}

bool png_has_chunk(std::string_view png, std::initializer_list<std::string_view> types) {
  for (uint64_t at = 8; at + 8 <= png.size(); at += uint64_t{12} + big32(png, at)) {
    if (std::ranges::count(types, png.substr(at + 4, 4)) > 0) return true;
  }
  return false;
}

}  // namespace

std::optional<Size> size_in_header(std::string_view head, bool is_whole, bool upright) {
  if (head.size() < 30) return std::nullopt;
  if (head.starts_with("\xff\xd8\xff")) return jpeg_size(head, upright);
  if (head.starts_with("\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"sv)) {
    if (upright && (!is_whole || png_may_have_orientation(head))) return std::nullopt;
    return size_of(big32(head, 20), big32(head, 16));
  }
  if (head.starts_with("RIFF") && head.substr(8, 4) == "WEBP") {
    return upright && webp_may_have_orientation(head) ? std::nullopt : webp_size(head);
  }
  return std::nullopt;
}

// EXIF has its own chunk, and also travels in text chunks, as XMP does.
bool png_may_have_orientation(std::string_view png) {
  return png_has_chunk(png, {"eXIf", "tEXt", "zTXt", "iTXt"});
}

bool png_is_animated(std::string_view png) { return png_has_chunk(png, {"acTL"}); }

// The flags of the extended format announce EXIF and XMP.
bool webp_may_have_orientation(std::string_view webp) {
  return webp.size() > 20 && webp.substr(12, 4) == "VP8X" && (webp[20] & 0x0c) != 0;
}

}  // namespace pyshard::image
