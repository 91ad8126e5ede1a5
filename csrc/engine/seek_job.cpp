#include "engine/seek_job.h"

#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "engine/member_reader.h"
#include "image/codecs/registry.h"
#include "image/jpeg/seek_table.h"

namespace pyshard::engine {
namespace {

struct Jpegs {
  std::vector<size_t> members;
  std::vector<tar::Extent> extents;
};

bool named_as_jpeg(std::string_view field) {
  const std::string_view last = field.substr(field.rfind('.') + 1);
  return std::ranges::find(kJpegExtensions, last) != kJpegExtensions.end();
}

Jpegs jpegs_of(const index::Index& index, size_t shard, uint64_t sample) {
  const index::Record record = index.record(shard, sample);
  const auto extents = record.extents(index.summary(shard).stamp.size);
  Jpegs jpegs;
  for (size_t member = 0; member < extents.size(); ++member) {
    if (!named_as_jpeg(record.layout->fields[member])) continue;
    if (extents[member].size > limits::kMemberBytes) continue;
    jpegs.members.push_back(member);
    jpegs.extents.push_back(extents[member]);
  }
  return jpegs;
}

}  // namespace

SeekJob::SeekJob(std::shared_ptr<const index::Index> index, size_t shard)
    : Job(index->summary(shard).samples),
      index_(std::move(index)),
      shard_(shard),
      tables_(index_->summary(shard).samples) {}

void SeekJob::run(size_t sample) {
  const auto [members, extents] = jpegs_of(*index_, shard_, sample);
  thread_local Buffer buffer;
  const auto jpegs = read_members(*index_, shard_, extents, buffer);
  for (size_t i = 0; i < jpegs.size(); ++i) {
    index::add_seek_table(tables_[sample], members[i], image::make_seek_table(jpegs[i]));
    bytes_done_ += jpegs[i].size();
  }
  buffer.trim();
}

std::string SeekJob::section() const {
  check();
  // Each sample takes an offset, so a few JPEGs among many other samples are not worth theirs.
  std::string section = index::encode_seek_section(tables_);
  return section.size() * 100 <= bytes_done_ * image::jpeg::SeekTable::kPercentOfJpeg
             ? section
             : std::string();
}

uint64_t jpeg_bytes(const index::Index& index, size_t shard) {
  uint64_t bytes = 0;
  for (uint64_t sample = 0; sample < index.summary(shard).samples; ++sample) {
    for (const tar::Extent& extent : jpegs_of(index, shard, sample).extents) bytes += extent.size;
  }
  return bytes;
}

}  // namespace pyshard::engine
