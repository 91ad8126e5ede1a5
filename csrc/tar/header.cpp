#include "tar/header.h"

#include <charconv>

#include "base/bytes.h"
#include "base/error.h"
#include "base/hash.h"

namespace pyshard::tar {
namespace {

// No file is this long, and sums of such sizes cannot overflow.
constexpr uint64_t kLargestNumber = uint64_t{1} << 62;

std::optional<uint64_t> parse_digits(std::string_view text, int base) {
  uint64_t value = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value, base);
  if (result.ec != std::errc() || result.ptr != end || value > kLargestNumber) return std::nullopt;
  return value;
}

// Octal text or, for what does not fit, GNU's big-endian binary.
std::optional<uint64_t> parse_number(std::string_view field) {
  if (field.front() == '\x80') {
    uint64_t value = 0;
    for (const char byte : field.substr(1)) {
      if (value >= kLargestNumber >> 8) return std::nullopt;
      value = value << 8 | static_cast<uint8_t>(byte);
    }
    return value;
  }
  field = until_nul(field);
  while (field.starts_with(' ')) field.remove_prefix(1);
  while (field.ends_with(' ')) field.remove_suffix(1);
  return field.empty() ? 0 : parse_digits(field, 8);
}

// The checksum counts its own field as spaces. Some old writers summed signed bytes.
template <typename Byte>
int64_t checksum(std::string_view block) {
  int32_t sum = 8 * ' ';
  for (size_t i = 0; i < kBlockBytes; ++i) sum += static_cast<Byte>(block[i]);
  for (const char byte : block.substr(148, 8)) sum -= static_cast<Byte>(byte);
  return sum;
}

}  // namespace

bool is_zero(std::string_view bytes) {
  return bytes.empty() ||
         (bytes.front() == 0 && bytes.substr(1) == bytes.substr(0, bytes.size() - 1));
}

std::string_view until_nul(std::string_view bytes) { return bytes.substr(0, bytes.find('\0')); }

uint32_t header_tag(std::string_view block) { return static_cast<uint32_t>(hash_bytes(block)); }

bool has_checksum(std::string_view block) {
  const auto stored = static_cast<int64_t>(parse_number(block.substr(148, 8)).value_or(0));
  return stored == checksum<uint8_t>(block) || stored == checksum<int8_t>(block);
}

Header parse_header(std::string_view block) {
  if (!has_checksum(block)) throw DataError("a header's checksum is wrong");
  const auto size = parse_number(block.substr(124, 12));
  if (!size) throw DataError("a header's size is not a valid number");
  // GNU headers, whose magic ends in a space, keep times where ustar keeps the prefix.
  const bool has_prefix = until_nul(block.substr(257, 6)) == "ustar";
  return {
      .type = block[156],
      .size = *size,
      .prefix = has_prefix ? until_nul(block.substr(345, 155)) : std::string_view(),
      .name = until_nul(block.substr(0, 100)),
      .link = until_nul(block.substr(157, 100)),
      .sparse_map_continues = block[482] != 0,
  };
}

void parse_pax(std::string_view records, Overrides& overrides) {
  // Each record is "<length> <keyword>=<value>\n", and the length counts all of that.
  while (!records.empty() && records.front() != '\0') {
    const size_t space = records.find(' ');
    const uint64_t length = parse_digits(records.substr(0, space), 10).value_or(0);
    const size_t equals = records.substr(0, length).find('=');
    if (length > records.size() || equals == std::string_view::npos || equals <= space ||
        records[length - 1] != '\n') {
      throw DataError("a pax header has a malformed record");
    }
    const std::string_view keyword = records.substr(space + 1, equals - space - 1);
    const std::string_view value = records.substr(equals + 1, length - equals - 2);
    records.remove_prefix(length);

    if (keyword.starts_with("GNU.sparse.") || keyword == "SUN.holesdata") overrides.sparse = true;
    if (keyword == "path" || keyword == "GNU.sparse.name") {
      overrides.name = value.empty() ? std::nullopt : std::optional<std::string>(value);
    } else if (keyword == "linkpath") {
      overrides.link = value;
    } else if (keyword == "size") {
      overrides.size = parse_digits(value, 10);
      if (!overrides.size) throw DataError("a pax header's size is not a valid number");
    }
  }
}

}  // namespace pyshard::tar
