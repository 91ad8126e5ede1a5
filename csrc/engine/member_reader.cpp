#include "engine/member_reader.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>

#include "base/error.h"
#include "tar/header.h"

namespace pyshard::engine {
namespace {

using tar::kBlockBytes;

constexpr int kRetries = 4;

[[noreturn]] void throw_changed(const std::string& path) {
  throw IoError(path,
                "the shard has changed since it was indexed; open the dataset again or, if its "
                "index was published, run `pyshard index --out` again");
}

void perform(const index::Index& index, size_t shard, std::span<const Range> reads, char* buffer) {
  const std::string& path = index.shard(shard).path;
  const auto file = index.files().get(shard, path);
  for (const auto& [begin, end, place] : reads) file->read(begin, {buffer + place, end - begin});
  if (!index.is_unchanged(shard, file->stamp())) throw_changed(path);
}

}  // namespace

void read_ranges(const index::Index& index, size_t shard, std::span<const Range> ranges,
                 char* buffer) {
  for (int attempt = 0;; ++attempt) {
    try {
      return perform(index, shard, ranges, buffer);
    } catch (const IoError& error) {
      if (attempt == kRetries || !error.is_transient()) throw;
      index.files().close();
      std::this_thread::sleep_for(std::chrono::milliseconds(50 << attempt));
    }
  }
}

std::string_view checked_member(const index::Index& index, size_t shard, const tar::Extent& extent,
                                std::string_view with_header) {
  if (tar::header_tag(with_header.substr(0, kBlockBytes)) != extent.tag) {
    throw_changed(index.shard(shard).name);
  }
  return with_header.substr(kBlockBytes);
}

std::vector<std::string_view> read_members(const index::Index& index, size_t shard,
                                           std::span<const tar::Extent> extents, Buffer& buffer) {
  if (extents.empty()) return {};
  std::vector<size_t> by_offset(extents.size());
  std::iota(by_offset.begin(), by_offset.end(), 0);
  std::ranges::sort(by_offset, {}, [&](size_t i) { return extents[i].offset; });

  std::vector<Range> reads;
  std::vector<size_t> places(extents.size());
  size_t total = 0;
  for (const size_t i : by_offset) {
    const uint64_t begin = extents[i].offset - kBlockBytes;
    if (reads.empty() || begin > reads.back().end + kLargestGap) {
      reads.push_back({begin, begin, total});
    }
    Range& read = reads.back();
    read.end = std::max(read.end, extents[i].offset + extents[i].size);
    places[i] = read.place + (begin - read.begin);
    total = read.end_place();
  }

  char* data = buffer.reserve_chars(total);
  read_ranges(index, shard, reads, data);
  std::vector<std::string_view> members;
  members.reserve(extents.size());
  for (size_t i = 0; i < extents.size(); ++i) {
    const std::string_view with_header(data + places[i], kBlockBytes + extents[i].size);
    members.push_back(checked_member(index, shard, extents[i], with_header));
  }
  return members;
}

}  // namespace pyshard::engine
