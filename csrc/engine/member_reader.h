#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "index/index.h"

namespace pyshard::engine {

// Reads members of one shard into `buffer`, and returns their bytes in the order asked for.
// Neighbours take one read. Throws IoError, after retries where they may help, and whenever the
// shard is no longer the one that was indexed.
std::vector<std::string_view> read_members(const index::Index& index, size_t shard,
                                           std::span<const tar::Extent> extents, Buffer& buffer);

}  // namespace pyshard::engine
