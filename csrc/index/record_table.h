#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "index/entry.h"

namespace pyshard::index {

// Reads the records of a shard, from a table that may be mapped. See Note [Mapped bytes].
//
// It checks the whole table once, and keeps a hash for each group of neighbours. A read copies one
// group and checks that, so the table itself stays shared between processes.
class RecordTable {
 public:
  // These throw DataError if the table is not the summary's, is malformed, or has changed since.
  // The summary, and bytes that are not given away, must outlast the table.
  RecordTable(const Summary& summary, std::string_view stored);
  RecordTable(const Summary& summary, std::unique_ptr<const std::string> owned);

  Record record(uint64_t sample) const;
  std::string bytes() const;

 private:
  struct Group {
    uint32_t begin;  // Among the records.
    uint32_t hash;
  };

  // A group's offsets and its records, in `table`.
  std::pair<std::string_view, std::string_view> parts_of(size_t group,
                                                         std::string_view table) const;
  std::shared_ptr<const std::string> read_group(size_t group) const;

  const Summary& summary_;
  std::string_view stored_;
  std::unique_ptr<const std::string> owned_;
  std::vector<Group> groups_;
  uint64_t id_;  // Unlike an address, it is never used again.
};

}  // namespace pyshard::index
