#include "index/seek_file.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "base/hash.h"
#include "index/wire.h"

namespace pyshard::index {

constexpr std::string_view kMagic = "PYSHSEEK";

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

std::string find_seek_table(std::string_view section, uint64_t sample, size_t member) {
  if (section.empty()) return {};
  Cursor offsets(section);
  if (load<uint32_t>(io::copy_mapped(Cursor(section).take(sizeof(uint32_t))).data()) == 0)
    return {};
  std::atomic_thread_fence(std::memory_order_acquire);
  offsets.take(sample * sizeof(uint32_t));
  const std::string bounds = io::copy_mapped(offsets.take(2 * sizeof(uint32_t)));
  const auto begin = load<uint32_t>(bounds.data());
  const auto end = load<uint32_t>(&bounds[sizeof(uint32_t)]);
  require(begin <= end && end <= section.size());
  const std::string of_sample = io::copy_mapped(section.substr(begin, end - begin));
  for (Cursor tables(of_sample); !tables.rest().empty();) {
    const uint64_t owner = tables.varint();
    const std::string_view table = tables.string();
    if (owner == member) return std::string(table);
  }
  return {};
}

std::string SeekFileEncoder::head() {
  std::string out(kMagic);
  put_fixed(out, kSeekVersion);
  return out;
}

void SeekFileEncoder::add(uint64_t key, std::string_view section) {
  for (const uint64_t word : {key, hash_bytes(section), uint64_t{section.size()}})
    put_fixed(directory_, word);
}

std::string SeekFileEncoder::tail() const {
  std::string out = directory_;
  put_fixed(out, uint64_t{directory_.size()});
  put_fixed(out, hash_bytes(directory_));
  return out;
}

std::pair<size_t, size_t> SeekFileEncoder::end_sizes(size_t sections) {
  return {head().size(), (3 * sections + 2) * sizeof(uint64_t)};
}

std::vector<SeekFile::Section> SeekFile::parse(std::string_view bytes) {
  constexpr size_t kFooterBytes = 2 * sizeof(uint64_t);
  Cursor file(bytes);
  const std::string start = io::copy_mapped(file.take(kMagic.size() + sizeof kSeekVersion));
  Cursor head(start);
  require(head.take(kMagic.size()) == kMagic);
  if (const auto version = head.fixed<uint32_t>(); version != kSeekVersion) {
    throw DataError("the seek tables have format version " + std::to_string(version) +
                    ", and this pyshard reads version " + std::to_string(kSeekVersion));
  }
  require(file.rest().size() >= kFooterBytes);
  Cursor body(file.take(file.rest().size() - kFooterBytes));
  const std::string end = io::copy_mapped(file.rest());
  Cursor footer(end);
  const auto directory_bytes = footer.fixed<uint64_t>();
  require(directory_bytes <= body.rest().size());
  Cursor contents(body.take(body.rest().size() - directory_bytes));
  const std::string listing = io::copy_mapped(body.rest());
  require(hash_bytes(listing) == footer.fixed<uint64_t>());

  std::vector<Section> sections;
  for (Cursor directory(listing); !directory.rest().empty();) {
    const auto key = directory.fixed<uint64_t>();
    const auto hash = directory.fixed<uint64_t>();
    sections.push_back({key, hash, contents.take(directory.fixed<uint64_t>())});
  }
  require(contents.rest().empty());
  return sections;
}

}  // namespace pyshard::index
