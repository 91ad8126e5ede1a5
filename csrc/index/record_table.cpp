#include "index/record_table.h"

#include <algorithm>
#include <atomic>

#include "base/hash.h"
#include "index/wire.h"
#include "io/mapping.h"

namespace pyshard::index {
namespace {

constexpr uint64_t kGroupSamples = 64;
constexpr size_t kOffsetBytes = sizeof(uint32_t);

uint64_t new_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

uint32_t hash_of(std::string_view offsets, std::string_view records) {
  return static_cast<uint32_t>(combine(hash_bytes(offsets), hash_bytes(records)));
}

}  // namespace

RecordTable::RecordTable(const Summary& summary, std::string_view stored)
    : summary_(summary), stored_(stored), id_(new_id()) {
  const std::string table = bytes();
  require(summary.samples <= table.size() / kOffsetBytes);
  groups_.resize(round_up(summary.samples, kGroupSamples) / kGroupSamples);
  uint64_t limit = table.size() - summary.samples * kOffsetBytes;
  for (size_t group = groups_.size(); group-- > 0;) {
    groups_[group].begin = load<uint32_t>(&table[group * kGroupSamples * kOffsetBytes]);
    require(groups_[group].begin <= limit);
    limit = groups_[group].begin;
    const auto [offsets, records] = parts_of(group, table);
    groups_[group].hash = hash_of(offsets, records);
  }
}

RecordTable::RecordTable(const Summary& summary, std::unique_ptr<const std::string> owned)
    : RecordTable(summary, *owned) {
  owned_ = std::move(owned);
}

std::string RecordTable::bytes() const {
  std::string table = io::copy_mapped(stored_);
  require(hash_bytes(table) == summary_.table_hash);
  return table;
}

std::pair<std::string_view, std::string_view> RecordTable::parts_of(size_t group,
                                                                    std::string_view table) const {
  const std::string_view offsets = table.substr(0, summary_.samples * kOffsetBytes);
  const std::string_view records = table.substr(offsets.size());
  const size_t end = group + 1 < groups_.size() ? groups_[group + 1].begin : records.size();
  return {offsets.substr(group * kGroupSamples * kOffsetBytes, kGroupSamples * kOffsetBytes),
          records.substr(0, end).substr(groups_[group].begin)};
}

std::shared_ptr<const std::string> RecordTable::read_group(size_t group) const {
  // Most passes over many samples go from neighbour to neighbour.
  thread_local std::pair<uint64_t, size_t> latest;
  thread_local std::shared_ptr<const std::string> latest_bytes;
  if (latest != std::pair(id_, group)) {
    const auto [offsets, records] = parts_of(group, stored_);
    auto copy = std::make_shared<const std::string>(io::copy_mapped(offsets, records));
    const std::string_view both = *copy;
    require(hash_of(both.substr(0, offsets.size()), both.substr(offsets.size())) ==
            groups_[group].hash);
    latest = {id_, group};
    latest_bytes = std::move(copy);
  }
  return latest_bytes;
}

Record RecordTable::record(uint64_t sample) const {
  require(sample < summary_.samples);
  const size_t group = sample / kGroupSamples;
  auto bytes = read_group(group);
  const auto offset = load<uint32_t>(&(*bytes)[sample % kGroupSamples * kOffsetBytes]);
  require(offset >= groups_[group].begin);
  Cursor cursor(*bytes);
  cursor.take(std::min(summary_.samples - group * kGroupSamples, kGroupSamples) * kOffsetBytes);
  cursor.take(offset - groups_[group].begin);
  const std::string_view key = cursor.string();
  const uint64_t layout = cursor.varint();
  require(layout < summary_.layouts.size());
  return {key, &summary_.layouts[layout], cursor.rest(), std::move(bytes)};
}

}  // namespace pyshard::index
