#include "index/query.h"

#include <algorithm>

#include "base/hash.h"

namespace pyshard::index {

std::map<std::string, uint64_t> field_counts(const Index& index) {
  std::map<std::string, uint64_t> counts;
  for (size_t shard = 0; shard < index.shard_count(); ++shard) {
    for (const Layout& layout : index.summary(shard).layouts) {
      for (const std::string& field : layout.fields) counts[field] += layout.samples;
    }
  }
  return counts;
}

std::vector<int64_t> samples_lacking(const Index& index, const std::vector<Sources>& required) {
  std::vector<int64_t> samples;
  std::vector<bool> lacks;
  for (size_t shard = 0; shard < index.shard_count(); ++shard) {
    const Summary& summary = index.summary(shard);
    lacks.clear();
    for (const Layout& layout : summary.layouts) {
      lacks.push_back(std::ranges::any_of(
          required, [&](const Sources& sources) { return !match(layout, sources); }));
    }
    if (std::find(lacks.begin(), lacks.end(), true) == lacks.end()) continue;
    for (uint64_t i = 0; i < summary.samples; ++i) {
      if (lacks[index.record(shard, i).layout - summary.layouts.data()]) {
        samples.push_back(index.starts()[shard] + static_cast<int64_t>(i));
      }
    }
  }
  return samples;
}

bool is_sequential(const Index& index, size_t shard) {
  const Summary& summary = index.summary(shard);
  uint64_t previous = 0;
  for (uint64_t i = 0; i < summary.samples; ++i) {
    auto extents = index.record(shard, i).extents(summary.stamp.size);
    std::ranges::sort(extents, {}, &tar::Extent::offset);
    for (const tar::Extent& extent : extents) {
      if (extent.offset <= previous) return false;
      previous = extent.offset;
    }
  }
  return true;
}

uint64_t fingerprint(const Index& index) {
  uint64_t hash = 0;
  for (size_t shard = 0; shard < index.shard_count(); ++shard) {
    hash = combine(hash, index.summary(shard).samples, index.summary(shard).keys_hash);
  }
  return hash;
}

std::vector<uint64_t> hash_keys(const Index& index, std::span<const int64_t> samples) {
  std::vector<uint64_t> hashes;
  hashes.reserve(samples.size());
  for (const int64_t sample : samples)
    hashes.push_back(hash_bytes(index.locate(sample).record.key));
  return hashes;
}

}  // namespace pyshard::index
