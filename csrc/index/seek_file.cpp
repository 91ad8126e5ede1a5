#include "index/seek_file.h"

#include <algorithm>
#include <limits>

#include "base/hash.h"
#include "index/wire.h"

namespace pyshard::index {

uint64_t seek_key(const Summary& summary, bool published) {
  return combine(summary.table_hash, summary.stamp.size, published ? 0 : summary.stamp.modified);
}

void add_seek_table(std::string& sample, size_t member, std::string_view table) {
  if (table.empty()) return;
  put_varint(sample, member);
  put_string(sample, table);
}

std::string encode_seek_section(std::span<const std::string> samples) {
  if (std::ranges::all_of(samples, &std::string::empty)) return {};
  std::string section;
  std::string tables;
  const size_t start = (samples.size() + 1) * sizeof(uint32_t);
  put_fixed(section, static_cast<uint32_t>(start));
  for (const std::string& sample : samples) {
    // Past the reach of the offsets, in a shard of over 140 GB, images go without.
    if (start + tables.size() + sample.size() <= std::numeric_limits<uint32_t>::max()) {
      tables += sample;
    }
    put_fixed(section, static_cast<uint32_t>(start + tables.size()));
  }
  return section + tables;
}

std::string_view find_seek_table(std::string_view section, uint64_t sample, size_t member) {
  if (section.empty()) return {};
  Cursor offsets(section);
  offsets.take(sample * sizeof(uint32_t));
  const auto begin = offsets.fixed<uint32_t>();
  const auto end = offsets.fixed<uint32_t>();
  require(begin <= end && end <= section.size());
  for (Cursor tables(section.substr(begin, end - begin)); !tables.rest().empty();) {
    const uint64_t owner = tables.varint();
    const std::string_view table = tables.string();
    if (owner == member) return table;
  }
  return {};
}

std::vector<SeekFile::Section> SeekFile::parse(std::string_view bytes) {
  constexpr std::string_view kMagic = "PYSHSEEK";
  constexpr size_t kFooterBytes = 2 * sizeof(uint64_t);
  Cursor file(bytes);
  require(file.take(kMagic.size()) == kMagic);
  if (const auto version = file.fixed<uint32_t>(); version != kSeekVersion) {
    throw DataError("the seek tables have format version " + std::to_string(version) +
                    ", and this pyshard reads version " + std::to_string(kSeekVersion));
  }
  require(file.rest().size() >= kFooterBytes);
  Cursor body(file.take(file.rest().size() - kFooterBytes));
  const auto directory_bytes = file.fixed<uint64_t>();
  require(directory_bytes <= body.rest().size());
  Cursor contents(body.take(body.rest().size() - directory_bytes));
  require(hash_bytes(body.rest()) == file.fixed<uint64_t>());

  std::vector<Section> sections;
  while (!body.rest().empty()) {
    const auto key = body.fixed<uint64_t>();
    const auto hash = body.fixed<uint64_t>();
    sections.push_back({key, hash, contents.take(body.fixed<uint64_t>())});
  }
  require(contents.rest().empty());
  return sections;
}

}  // namespace pyshard::index
