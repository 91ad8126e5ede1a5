#include "index/index.h"

#include <algorithm>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/fork.h"

namespace pyshard::index {
namespace {

// Threads may race to fill `place`. All get the winner's table.
template <typename Make>
const RecordTable& made_once(std::atomic<const RecordTable*>& place, Make make) {
  const RecordTable* winner = place;
  if (winner != nullptr) return *winner;
  std::unique_ptr<const RecordTable> made = make();
  return place.compare_exchange_strong(winner, made.get()) ? *made.release() : *winner;
}

}  // namespace

std::optional<Match> match(const Layout& layout, const Sources& sources, size_t first) {
  for (size_t source = first; source < sources.size(); ++source) {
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
      first_seen_(shards_.size()),
      seek_sections_(shards_.size()) {
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    starts_.push_back(starts_.back() + static_cast<int64_t>(summary(shard).samples));
  }
  if (!seek_files.empty()) attach(seek_files);
}

void Index::attach(const SeekFiles& seek_files) const {
  std::unordered_multimap<uint64_t, size_t> wanted;
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    if (seek_sections_[shard] == nullptr) wanted.emplace(seek_key(summary(shard)), shard);
  }
  const auto is_wanted = [&](const auto& section) { return wanted.contains(section.key); };
  for (const auto& file : seek_files) {
    if (std::ranges::none_of(file->sections(), is_wanted)) continue;
    {
      const std::lock_guard lock(shared_state_mutex());
      seek_files_.push_back(file);
    }
    for (const SeekFile::Section& section : file->sections()) {
      while (const auto found = wanted.extract(section.key)) {
        seek_sections_[found.mapped()] = &section;
      }
    }
  }
}

Index::~Index() {
  for (const TableState& state : tables_) {
    delete state.stored.load();
    delete state.rebuilt.load();
  }
}

bool Index::is_unchanged(size_t shard, const io::Stamp& now) const {
  const io::Stamp& indexed = summary(shard).stamp;
  if (now.size != indexed.size) return false;
  if (indexed.modified != 0) return now.modified == indexed.modified;
  FirstSeen::Time& time = first_seen_[shard];
  int64_t first = time;
  return (first == 0 && time.compare_exchange_strong(first, now.modified)) || first == now.modified;
}

template <typename Read>
auto Index::with_table(size_t shard, Read read) const {
  const EntryView& stored = entry(shard);
  TableState& state = tables_[shard];
  if (state.rebuilt == nullptr) {
    try {
      return read(made_once(state.stored, [&] {
        return std::make_unique<const RecordTable>(stored.summary, stored.table);
      }));
    } catch (const DataError&) {
      shards_[shard].segment->discard();
    }
  }
  return read(made_once(state.rebuilt, [&] { return rebuild_table(shard); }));
}

std::unique_ptr<const RecordTable> Index::rebuild_table(size_t shard) const {
  if (shards_[shard].is_remote()) {
    throw IoError(shards_[shard].name, "its index is damaged; open the dataset again");
  }
  tar::ScanControl control;
  Entry fresh = scan_shard(shards_[shard].path, control);
  if (fresh.summary.table_hash != summary(shard).table_hash) {
    throw IoError(shards_[shard].name, "its index is damaged, and it has changed since indexing");
  }
  return std::make_unique<const RecordTable>(
      summary(shard), std::make_unique<const std::string>(std::move(fresh.table)));
}

std::string Index::table(size_t shard) const {
  return with_table(shard, [](const RecordTable& table) { return table.bytes(); });
}

Record Index::record(size_t shard, uint64_t sample_in_shard) const {
  try {
    return with_table(shard,
                      [&](const RecordTable& table) { return table.record(sample_in_shard); });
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
    if (state.stored == nullptr && !state.announced.exchange(true))
      io::will_need(entry(shard).table);
  }
}

Index::Located Index::locate(int64_t sample) const {
  const size_t shard = shard_of(sample);
  const uint64_t in_shard = sample - starts_[shard];
  return {shard, in_shard, record(shard, in_shard)};
}

}  // namespace pyshard::index
