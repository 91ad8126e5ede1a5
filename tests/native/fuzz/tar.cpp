#include <algorithm>
#include <cstdio>
#include <set>

#include "base/error.h"
#include "fuzz/harnesses.h"
#include "index/record_table.h"
#include "index/segment.h"
#include "tar/header.h"
#include "tar/stream.h"

namespace pyshard::fuzz {
namespace {

using tar::kBlockBytes;

class MemorySource final : public io::Source {
 public:
  explicit MemorySource(std::string_view bytes) : bytes_(bytes) {}

  uint64_t size() const override { return bytes_.size(); }
  void read(uint64_t offset, std::span<char> out) const override {
    expect(offset <= size() && out.size() <= size() - offset, "reads stay inside the file");
    bytes_.copy(out.data(), out.size(), offset);
  }

 private:
  std::string_view bytes_;
};

// Repairs the blocks whose checksum field ends in a space, as writers end it. The others are left,
// so that wrong checksums are tried too.
std::string with_checksums(std::string_view input) {
  std::string bytes(input);
  for (size_t at = 0; at + kBlockBytes <= bytes.size(); at += kBlockBytes) {
    char* block = &bytes[at];
    if (block[155] != ' ') continue;
    std::fill_n(block + 148, 8, ' ');
    unsigned sum = 0;
    for (size_t i = 0; i < kBlockBytes; ++i) sum += static_cast<uint8_t>(block[i]);
    std::snprintf(block + 148, 7, "%06o", sum & 0777777);
  }
  return bytes;
}

void check_extent(const tar::Extent& extent, std::string_view file) {
  expect(extent.offset >= kBlockBytes && extent.offset % kBlockBytes == 0, "data follows a header");
  expect(extent.offset <= file.size() && extent.size <= file.size() - extent.offset,
         "a member lies inside the file");
  expect(extent.tag == tar::header_tag(file.substr(extent.offset - kBlockBytes, kBlockBytes)),
         "a tag is that of the block before the data");
}

// The names and contents of the files in a stream, followed by any error.
std::vector<std::string> streamed(std::string_view file, size_t chunk_bytes) {
  std::vector<std::string> found;
  tar::StreamParser parser;
  try {
    for (size_t at = 0; at < file.size(); at += chunk_bytes) {
      parser.feed(file.substr(at, chunk_bytes), [&](std::string_view name, std::string_view data) {
        found.emplace_back(name);
        found.emplace_back(data);
      });
    }
    parser.finish();
  } catch (const DataError& error) {
    found.emplace_back(error.what());
  }
  return found;
}

void check_stream(std::string_view file, const tar::Listing& listing) {
  const auto whole = streamed(file, file.size());
  expect(whole == streamed(file, 1 + file.size() % 701), "the size of chunks does not matter");
  if (!listing.damage.empty() || listing.concatenated) return;
  std::vector<std::string> listed;
  for (const tar::Member& member : listing.members) {
    if (member.kind == tar::Member::Kind::kSparse) return;
    if (member.kind != tar::Member::Kind::kFile) continue;
    listed.push_back(member.name);
    listed.emplace_back(file.substr(member.extent.offset, member.extent.size));
  }
  const bool has_failed = whole.size() % 2 == 1;
  expect(has_failed ? whole.back().find("sparse") != std::string::npos : whole == listed,
         "a stream has the files that a scan lists");
}

}  // namespace

void check_tar(std::string_view input) {
  const std::string file = with_checksums(input);
  tar::ScanControl control;
  const tar::Listing listing = tar::list_members(MemorySource(file), control);
  expect(control.bytes_done == file.size(), "progress ends at the file's size");
  check_stream(file, listing);
  const tar::Shard shard = tar::group_samples(listing);
  expect(listing.damage.empty() || !shard.damage.empty(), "damage is passed on");

  const index::Entry entry = index::encode_entry(shard);
  const index::EntryView view{entry.summary, entry.table};
  const index::Segment segment(index::encode_segment({&view, 1}));
  const auto& [summary, table] = segment.entries().at(0);
  expect(summary.samples == shard.samples.size(), "every sample is stored");

  const index::RecordTable records(summary, table);
  std::set<std::string> keys;
  for (size_t i = 0; i < shard.samples.size(); ++i) {
    const index::Record record = records.record(i);
    expect(record.key == shard.samples[i].key, "keys are read back");
    expect(!record.key.empty() && keys.emplace(record.key).second, "each sample has its own key");
    const auto fields = shard.fields_of(shard.samples[i]);
    const auto extents = record.extents(file.size());
    expect(!fields.empty() && extents.size() == fields.size(), "every field is stored");
    for (size_t j = 0; j < fields.size(); ++j) {
      check_extent(extents[j], file);
      expect(record.layout->fields[j] == fields[j].name &&
                 extents[j].offset == fields[j].extent.offset &&
                 extents[j].size == fields[j].extent.size,
             "fields are read back");
    }
  }
}

}  // namespace pyshard::fuzz
