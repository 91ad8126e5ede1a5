// One 512-byte tar header (v7, ustar or GNU), and the records of a pax header.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace pyshard::tar {

inline constexpr uint64_t kBlockBytes = 512;

// Its views point into the block that was parsed.
struct Header {
  char type;
  uint64_t size;
  std::string_view prefix;
  std::string_view name;
  std::string_view link;
  bool sparse_map_continues;  // GNU sparse members only.
};

// What pax and GNU extension headers say about the member that follows them.
struct Overrides {
  std::optional<std::string> name;
  std::optional<std::string> link;
  std::optional<uint64_t> size;
  bool sparse = false;
};

bool has_checksum(std::string_view block);
bool is_zero(std::string_view bytes);
std::string_view until_nul(std::string_view bytes);

// Identifies a header block, so that a reader can tell that a member is still where it was.
uint32_t header_tag(std::string_view block);

// Both throw DataError.
Header parse_header(std::string_view block);
void parse_pax(std::string_view records, Overrides& overrides);

}  // namespace pyshard::tar
