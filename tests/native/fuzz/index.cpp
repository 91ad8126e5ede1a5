#include <algorithm>
#include <cstring>

#include "base/hash.h"
#include "fuzz/harnesses.h"
#include "index/query.h"
#include "index/wire.h"

namespace pyshard::fuzz {
namespace {

using namespace index;

std::string with_directory_hash(std::string_view input) {
  constexpr size_t kHashOffset = 12;
  Cursor cursor(input);
  cursor.take(kHashOffset + sizeof(uint64_t));
  const uint64_t hash = hash_bytes(cursor.string());
  std::string bytes(input);
  std::memcpy(&bytes[kHashOffset], &hash, sizeof hash);
  return bytes;
}

// Null if the input is refused.
std::shared_ptr<const Segment> open_with_hashes(std::string_view input) {
  std::unique_ptr<Segment> parsed;
  try {
    parsed = std::make_unique<Segment>(with_directory_hash(input));
  } catch (const DataError&) {
    return nullptr;
  }
  std::vector<EntryView> entries = parsed->entries();
  for (EntryView& entry : entries) entry.summary.table_hash = hash_bytes(entry.table);
  const std::string bytes = encode_segment(entries);
  auto segment = std::make_shared<const Segment>(bytes);
  expect(encode_segment(segment->entries()) == bytes, "a segment is read back");
  return segment;
}

void check_sample(const Index& index, int64_t sample) {
  const auto [shard, sample_in_shard, record] = index.locate(sample);
  expect(index.starts()[shard] + static_cast<int64_t>(sample_in_shard) == sample &&
             sample < index.starts()[shard + 1],
         "a sample is found in its shard");
  expect(hash_keys(index, {&sample, 1}).at(0) == hash_bytes(record.key), "keys are hashed");
  const uint64_t file_size = index.summary(shard).stamp.size;
  const auto extents = record.extents(file_size);
  for (size_t i = 0; i < extents.size(); ++i) {
    expect(extents[i].offset >= 512 && extents[i].offset <= file_size &&
               extents[i].size <= file_size - extents[i].offset,
           "a member lies inside the file");
    const auto found = match(*record.layout, {record.layout->fields[i]});
    expect(found && found->member == i, "each field is found");
  }
}

}  // namespace

void check_index(std::string_view input) {
  const auto segment = open_with_hashes(input);
  if (!segment) return;
  std::vector<ShardRef> shards;
  for (size_t i = 0; i < segment->entries().size(); ++i) shards.push_back({segment, i, "", ""});
  const Index index(shards);
  const auto samples = static_cast<uint64_t>(index.size());
  expect(samples <= input.size(), "an index claims no more samples than it can hold");
  expect(fingerprint(index) == fingerprint(Index(shards)), "the fingerprint is repeatable");
  for (const auto& [field, count] : field_counts(index)) {
    expect(count <= samples, "no field is counted twice");
  }
  // A malformed table is only noticed when it is read.
  try {
    for (int64_t sample = 0; sample < index.size(); ++sample) check_sample(index, sample);
  } catch (const IoError&) {
  } catch (const DataError&) {
  }
  try {
    const auto lacking = samples_lacking(index, {{"jpg", "png"}, {"txt"}});
    expect(std::ranges::is_sorted(lacking) && (lacking.empty() || lacking.back() < index.size()),
           "lacking samples exist, and ascend");
  } catch (const IoError&) {
  }
}

}  // namespace pyshard::fuzz
