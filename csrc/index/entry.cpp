#include "index/entry.h"

#include <limits>
#include <unordered_map>

#include "base/hash.h"
#include "index/wire.h"
#include "tar/header.h"

namespace pyshard::index {
namespace {

using tar::kBlockBytes;

// Members are placed by their distance in blocks from the end of the one before, which is small.
uint64_t end_block(const tar::Extent& extent) {
  return (extent.offset + extent.size + kBlockBytes - 1) / kBlockBytes;
}

void put_members(std::string& out, std::span<const tar::Field> fields) {
  uint64_t previous = 0;
  for (const auto& [name, extent] : fields) {
    put_signed(out, static_cast<int64_t>(extent.offset / kBlockBytes - previous));
    put_varint(out, extent.size);
    put_fixed(out, extent.tag);
    previous = end_block(extent);
  }
}

}  // namespace

std::vector<tar::Extent> Record::extents(uint64_t file_size) const {
  std::vector<tar::Extent> extents(layout->fields.size());
  Cursor cursor(members);
  uint64_t previous = 0;
  for (tar::Extent& extent : extents) {
    const uint64_t block = previous + static_cast<uint64_t>(cursor.signed_varint());
    require(block > 0 && block <= file_size / kBlockBytes);
    extent.offset = block * kBlockBytes;
    extent.size = cursor.varint();
    extent.tag = cursor.fixed<uint32_t>();
    require(extent.size <= file_size - extent.offset);
    previous = end_block(extent);
  }
  return extents;
}

Entry encode_entry(const tar::Shard& shard) {
  Entry entry;
  auto& [summary, table] = entry;
  summary.samples = shard.samples.size();
  summary.damage = shard.damage;
  summary.warning = shard.warning;

  std::unordered_map<std::string, size_t> layout_numbers;
  auto layout = layout_numbers.end();
  std::string names;
  std::string records;
  for (const tar::Sample& sample : shard.samples) {
    const auto fields = shard.fields_of(sample);
    names.clear();
    for (const tar::Field& field : fields) put_string(names, field.name);
    if (layout == layout_numbers.end() || layout->first != names) {
      layout = layout_numbers.try_emplace(names, summary.layouts.size()).first;
    }
    if (layout->second == summary.layouts.size()) {
      Layout& added = summary.layouts.emplace_back();
      for (const tar::Field& field : fields) added.fields.push_back(field.name);
    }
    ++summary.layouts[layout->second].samples;
    summary.keys_hash = combine(summary.keys_hash, hash_bytes(sample.key));

    if (records.size() > std::numeric_limits<uint32_t>::max()) {
      throw DataError("the shard's index is over the limit of 4 GiB; split the shard");
    }
    put_fixed(table, static_cast<uint32_t>(records.size()));
    put_string(records, sample.key);
    put_varint(records, layout->second);
    put_members(records, fields);
  }
  table += records;
  summary.table_hash = hash_bytes(table);
  return entry;
}

Entry scan_shard(const std::string& path, tar::ScanControl& control) {
  const io::File file(path);
  const io::Stamp stamp = file.stamp();
  Entry entry;
  try {
    entry = encode_entry(tar::group_samples(tar::list_members(file, control)));
  } catch (const DataError& error) {
    throw IoError(path, error.what());
  }
  if (const io::Stamp now = file.stamp();
      now.size != file.size() || now.modified != stamp.modified) {
    throw IoError(path, "the file changed while it was being indexed");
  }
  entry.summary.path = path;
  entry.summary.stamp = stamp;
  return entry;
}

}  // namespace pyshard::index
