// Questions about many samples of an index.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "index/index.h"

namespace pyshard::index {

// How many samples have each field. It reads only summaries.
std::map<std::string, uint64_t> field_counts(const Index& index);

// The samples that have no source for one of `required`, in ascending order. It reads only the
// tables of shards that hold such a sample.
std::vector<int64_t> samples_lacking(const Index& index, const std::vector<Sources>& required);

// Whether each of a shard's samples lies after the one before, and no two members share bytes.
// Links and interleaved samples make this false. It reads the shard's table.
bool is_sequential(const Index& index, size_t shard);

// Covers the keys and their order, shard by shard, but not paths or times.
uint64_t fingerprint(const Index& index);

// The hash_bytes() of each sample's key.
std::vector<uint64_t> hash_keys(const Index& index, std::span<const int64_t> samples);

}  // namespace pyshard::index
