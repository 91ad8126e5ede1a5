#include "index/index.h"

#include <algorithm>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/hash.h"

namespace pyshard::index {

std::optional<Match> match(const Layout& layout, const Sources& sources) {
  for (size_t source = 0; source < sources.size(); ++source) {
    const auto found = std::ranges::lower_bound(layout.fields, sources[source]);
    if (found != layout.fields.end() && *found == sources[source]) {
      return Match{source, static_cast<size_t>(found - layout.fields.begin())};
    }
  }
  return std::nullopt;
}

Index::Index(std::vector<ShardRef> shards, const SeekFiles& seek_files)
    : shards_(std::move(shards)),
      starts_{0},
      tables_(shards_.size()),
      seek_sections_(shards_.size()) {
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    starts_.push_back(starts_.back() + static_cast<int64_t>(summary(shard).samples));
  }
  if (!seek_files.empty()) attach(seek_files);
}

void Index::attach(const SeekFiles& seek_files) {
  std::unordered_multimap<uint64_t, size_t> wanted;
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    wanted.emplace(seek_key(summary(shard)), shard);
  }
  for (const auto& file : seek_files) {
    const size_t before = wanted.size();
    for (const SeekFile::Section& section : file->sections()) {
      while (const auto found = wanted.extract(section.key)) {
        seek_sections_[found.mapped()] = section.bytes;
      }
    }
    if (wanted.size() < before) seek_files_.push_back(file);
  }
}

Index::~Index() {
  for (const TableState& state : tables_) delete state.rebuilt.load();
}

std::string_view Index::table(size_t shard) const {
  const auto& [summary, stored] = entry(shard);
  TableState& state = tables_[shard];
  if (state.checked) return stored;
  if (const std::string* rebuilt = state.rebuilt) return *rebuilt;
  if (hash_bytes(stored) == summary.table_hash) {
    state.checked = true;
    return stored;
  }
  auto rebuilt = std::make_unique<const std::string>(rebuild_table(shard));
  const std::string* winner = nullptr;
  return state.rebuilt.compare_exchange_strong(winner, rebuilt.get()) ? *rebuilt.release()
                                                                      : *winner;
}

std::string Index::rebuild_table(size_t shard) const {
  shards_[shard].segment->discard();
  if (shards_[shard].is_remote()) {
    throw IoError(shards_[shard].name, "its index is damaged; open the dataset again");
  }
  tar::ScanControl control;
  Entry fresh = scan_shard(shards_[shard].path, control);
  if (fresh.summary.table_hash != summary(shard).table_hash) {
    throw IoError(shards_[shard].name, "its index is damaged, and it has changed since indexing");
  }
  return std::move(fresh.table);
}

Record Index::record(size_t shard, uint64_t sample_in_shard) const {
  try {
    return read_record(summary(shard), table(shard), sample_in_shard);
  } catch (const DataError& error) {
    throw IoError(shards_[shard].name, error.what());
  }
}

size_t Index::shard_of(int64_t sample) const {
  if (sample < 0 || sample >= size()) throw std::out_of_range("no such sample");
  return std::ranges::upper_bound(starts_, sample) - starts_.begin() - 1;
}

void Index::will_locate(std::span<const int64_t> samples) const {
  for (const int64_t sample : samples) {
    const size_t shard = shard_of(sample);
    TableState& state = tables_[shard];
    if (!state.checked && !state.announced.exchange(true)) io::will_need(entry(shard).table);
  }
}

Index::Located Index::locate(int64_t sample) const {
  const size_t shard = shard_of(sample);
  const uint64_t in_shard = sample - starts_[shard];
  return {shard, in_shard, record(shard, in_shard)};
}

}  // namespace pyshard::index
