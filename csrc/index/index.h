#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "index/first_seen.h"
#include "index/record_table.h"
#include "index/seek_file.h"
#include "index/segment.h"
#include "io/open_files.h"

namespace pyshard::index {

// One shard of a dataset: where its entry is, and where its bytes are.
struct ShardRef {
  std::shared_ptr<const Segment> segment;
  size_t entry;
  std::string name;  // For messages.
  std::string path;  // The tar to read; not `name` if that had to be unpacked.

  bool is_remote() const { return path.empty(); }
};

// The fields that can supply a value, the most wanted first.
using Sources = std::vector<std::string>;

struct Match {
  size_t source;  // Among the sources.
  size_t member;  // Among the layout's fields.
};

std::optional<Match> match(const Layout& layout, const Sources& sources, size_t first = 0);

// The samples of a list of shards, numbered from 0. Any thread may call it. It takes no lock of
// its own, so it also works after fork.
class Index {
 public:
  struct Located {
    size_t shard;
    uint64_t sample_in_shard;
    Record record;
  };

  using SeekFiles = std::vector<std::shared_ptr<const SeekFile>>;

  explicit Index(std::vector<ShardRef> shards, const SeekFiles& seek_files = {});
  ~Index();
  Index(const Index&) = delete;
  Index& operator=(const Index&) = delete;

  int64_t size() const { return starts_.back(); }
  size_t shard_count() const { return shards_.size(); }
  // The number of each shard's first sample, and then size().
  const std::vector<int64_t>& starts() const { return starts_; }
  const ShardRef& shard(size_t number) const { return shards_.at(number); }
  const Summary& summary(size_t shard) const { return entry(shard).summary; }
  const io::OpenFiles& files() const { return files_; }
  // Takes the sections of shards that have none yet, and keeps the files that those are in.
  void attach(const SeekFiles& seek_files) const;
  // Null if no file has the shard. Its bytes are empty if the shard needs no tables.
  const SeekFile::Section* seek_section(size_t shard) const { return seek_sections_.at(shard); }

  // Whether this is the version that was indexed or, without a time in the index, first seen.
  bool is_unchanged(size_t shard, const io::Stamp& now) const;
  FirstSeen::Time& first_seen(size_t shard) const { return first_seen_[shard]; }

  // These throw IoError if the table is damaged and the shard cannot be scanned again.
  std::string table(size_t shard) const;
  Record record(size_t shard, uint64_t sample_in_shard) const;
  Located locate(int64_t sample) const;
  // Has the system read these samples' tables all at once, where they have not been used yet.
  void will_locate(std::span<const int64_t> samples) const;

 private:
  struct TableState {
    std::atomic<bool> announced = false;
    std::atomic<const RecordTable*> stored = nullptr;   // Owned.
    std::atomic<const RecordTable*> rebuilt = nullptr;  // Owned.
  };

  const EntryView& entry(size_t number) const {
    return shard(number).segment->entries().at(shard(number).entry);
  }
  size_t shard_of(int64_t sample) const;
  // What `read` gives for the stored table or, once that has failed, for one from a new scan.
  template <typename Read>
  auto with_table(size_t shard, Read read) const;
  std::unique_ptr<const RecordTable> rebuild_table(size_t shard) const;

  std::vector<ShardRef> shards_;
  std::vector<int64_t> starts_;
  mutable std::vector<TableState> tables_;
  FirstSeen first_seen_;
  mutable SeekFiles seek_files_;  // Guarded by shared_state_mutex().
  mutable std::vector<std::atomic<const SeekFile::Section*>> seek_sections_;
  io::OpenFiles files_;
};

}  // namespace pyshard::index
