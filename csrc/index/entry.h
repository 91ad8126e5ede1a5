// The index of one shard: a summary that is parsed when a dataset opens, and a table with a
// record for each sample, which is only touched when samples are read.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "io/file.h"
#include "tar/samples.h"

namespace pyshard::index {

// A set of fields, and how many of the shard's samples have exactly those.
struct Layout {
  std::vector<std::string> fields;  // Sorted.
  uint64_t samples = 0;
};

struct Summary {
  std::string path;
  io::Stamp stamp;  // A published index has no times.
  uint64_t samples = 0;
  uint64_t keys_hash = 0;
  uint64_t table_hash = 0;
  std::vector<Layout> layouts;
  std::string damage;
  std::string warning;
};

struct Entry {
  Summary summary;
  std::string table;
};

// One sample. It points into the summary that it came from, and into `bytes`.
struct Record {
  std::string_view key;
  const Layout* layout;
  std::string_view members;
  std::shared_ptr<const std::string> bytes;

  // One for each of the layout's fields. Throws DataError unless all lie within `file_size`.
  std::vector<tar::Extent> extents(uint64_t file_size) const;
};

Entry encode_entry(const tar::Shard& shard);
// Scans the tar at `path`. Damage is recorded in the summary, not thrown.
Entry scan_shard(const std::string& path, tar::ScanControl& control);

}  // namespace pyshard::index
