#include "image/codecs/jpeg_markers.h"

#include <algorithm>
#include <cstdint>
#include <optional>

namespace pyshard::image {
namespace {

using namespace std::string_view_literals;

// Gives 0 for a number that is not wholly inside the bytes.
uint32_t number_at(std::string_view bytes, uint64_t offset, size_t size, bool big_endian) {
  if (offset + size > bytes.size()) return 0;
  uint32_t value = 0;
  for (size_t i = 0; i < size; ++i) {
    value = value << 8 | static_cast<uint8_t>(bytes[offset + (big_endian ? i : size - 1 - i)]);
  }
  return value;
}

std::optional<uint32_t> exif_orientation(std::string_view tiff) {
  constexpr uint32_t kOrientationTag = 0x0112;
  constexpr uint32_t kShort = 3;
  constexpr uint32_t kLong = 4;
  const bool big_endian = tiff.starts_with("MM");
  if (!big_endian && !tiff.starts_with("II")) return std::nullopt;
  const auto at = [&](uint64_t offset, size_t size) {
    return number_at(tiff, offset, size, big_endian);
  };
  const uint64_t directory = at(4, 4);
  const uint64_t end =
      std::min<uint64_t>(directory + 2 + uint64_t{12} * at(directory, 2), tiff.size());
  for (uint64_t entry = directory + 2; entry + 12 <= end; entry += 12) {
    const uint32_t type = at(entry + 2, 2);
    if (at(entry, 2) == kOrientationTag && (type == kShort || type == kLong)) {
      return at(entry + 8, type == kShort ? 2 : 4);
    }
  }
  return std::nullopt;
}

std::optional<uint32_t> xmp_orientation(std::string_view xmp) {
  for (const std::string_view opening : {"tiff:Orientation=\""sv, "tiff:Orientation>"sv}) {
    const size_t found = xmp.find(opening);
    if (found != std::string_view::npos)
      return number_at(xmp, found + opening.size(), 1, true) - '0';
  }
  return std::nullopt;
}

}  // namespace

int jpeg_orientation(std::string_view jpeg) {
  constexpr uint32_t kApp1 = 0xe1;
  constexpr uint32_t kStartOfScan = 0xda;
  std::optional<uint32_t> exif;
  std::optional<uint32_t> xmp;
  for (size_t at = jpeg.find('\xff'); at != std::string_view::npos && at + 4 <= jpeg.size();
       at = jpeg.find('\xff', at + 1)) {
    const uint32_t marker = number_at(jpeg, at + 1, 1, true);
    if (marker == kStartOfScan) break;
    if (marker == 0xff || marker < 0xc0 || (marker >= 0xd0 && marker <= 0xd9)) continue;
    const size_t length = std::max(number_at(jpeg, at + 2, 2, true), 2U);
    const std::string_view body = jpeg.substr(at + 4, length - 2);
    if (marker == kApp1 && !exif && body.starts_with("Exif\0\0"sv)) {
      exif = exif_orientation(body.substr(6));
    } else if (marker == kApp1 && body.starts_with("http://ns.adobe.com/xap/1.0/\0"sv)) {
      xmp = xmp_orientation(body);
    }
    at += length + 1;
  }
  const uint32_t orientation = exif.value_or(xmp.value_or(1));
  return orientation >= 1 && orientation <= 8 ? static_cast<int>(orientation) : 1;
}

bool has_end_marker(std::string_view scans) {
  return scans.ends_with("\xff\xd9") || scans.find("\xff\xd9") != std::string_view::npos;
}

std::string_view without_unwritten_tail(std::string_view scans) {
  constexpr size_t kPlausibleZeros = 4;
  return scans.substr(0, scans.find_last_not_of('\0') + 1 + kPlausibleZeros);
}

}  // namespace pyshard::image
