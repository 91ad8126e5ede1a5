// A segment is one immutable file that holds the entries of many shards.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "index/entry.h"
#include "io/mapping.h"

namespace pyshard::index {

inline constexpr uint32_t kFormatVersion = 1;

struct EntryView {
  Summary summary;
  std::string_view table;
};

std::string encode_segment(std::span<const EntryView> entries);

// Opening checks and parses the summaries, or throws DataError. Tables are checked by whoever
// first reads them, so that opening does not touch them.
class Segment {
 public:
  // A `disposable` file belongs to a cache, and is removed when it turns out to be damaged.
  Segment(std::string path, bool disposable);
  explicit Segment(std::string bytes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  // The tables last as long as the segment. See Note [Mapped bytes].
  const std::vector<EntryView>& entries() const { return entries_; }
  void discard() const;

 private:
  void parse(std::string_view bytes);

  std::string disposable_path_;
  std::unique_ptr<io::Mapping> mapping_;
  std::string owned_;
  std::vector<EntryView> entries_;
};

}  // namespace pyshard::index
