#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "index/index.h"

namespace pyshard::engine {

// Members that are closer than this take one read.
inline constexpr uint64_t kLargestGap = 16384;

// Bytes of a shard, and their place in a buffer.
struct Range {
  uint64_t begin;
  uint64_t end;
  size_t place;

  size_t end_place() const { return place + (end - begin); }
};

// All of these throw IoError whenever the shard is no longer the one that was indexed. Those that
// read are for local shards, and retry where that may help.

void read_ranges(const index::Index& index, size_t shard, std::span<const Range> ranges,
                 char* buffer);

// A member's bytes. The header before them shows that it is still in its place.
std::string_view checked_member(const index::Index& index, size_t shard, const tar::Extent& extent,
                                std::string_view with_header);

// Reads members of one shard into `buffer`, and returns their bytes in the order asked for.
std::vector<std::string_view> read_members(const index::Index& index, size_t shard,
                                           std::span<const tar::Extent> extents, Buffer& buffer);

}  // namespace pyshard::engine
