// Seek tables as the index stores them: a section for each shard, and many sections to a file.
// docs/reference/formats.md has the format.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "index/entry.h"
#include "io/mapping.h"

namespace pyshard::index {

inline constexpr uint32_t kSeekVersion = 1;

// Names the section of one version of a shard, wherever that lies. A published one has no time.
uint64_t seek_key(const Summary& summary, bool published = false);

// `member` counts among the fields of the sample's layout.
void add_seek_table(std::string& sample, size_t member, std::string_view table);
// Takes what `add_seek_table` made for each of a shard's samples. Empty if all of those are.
std::string encode_seek_section(std::span<const std::string> samples);
// Empty if there is none. Throws DataError on a malformed section, which may be mapped. One whose
// first offset is 0 is still to be downloaded.
std::string find_seek_table(std::string_view section, uint64_t sample, size_t member);

// A file is `head`, the sections as they were added, and then `tail`.
class SeekFileEncoder {
 public:
  static std::string head();
  void add(uint64_t key, std::string_view section);
  std::string tail() const;
  // Of the head and the tail.
  static std::pair<size_t, size_t> end_sizes(size_t sections);

 private:
  std::string directory_;
};

// Opening checks the directory, or throws DataError. Each table checks itself when it is used.
class SeekFile {
 public:
  struct Section {
    uint64_t key;
    uint64_t hash;
    std::string_view bytes;
  };

  explicit SeekFile(const std::string& path) : mapping_(path), sections_(parse(mapping_.bytes())) {}

  // They last as long as the file. See Note [Mapped bytes].
  const std::vector<Section>& sections() const { return sections_; }
  static std::vector<Section> parse(std::string_view bytes);

 private:
  io::Mapping mapping_;
  std::vector<Section> sections_;
};

}  // namespace pyshard::index
