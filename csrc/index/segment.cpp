#include "index/segment.h"

#include <unistd.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "base/hash.h"
#include "index/wire.h"

namespace pyshard::index {
namespace {

constexpr std::string_view kMagic = "PYSHARD\x1a";

void put_summary(std::string& out, const Summary& summary) {
  put_string(out, summary.path);
  put_varint(out, summary.stamp.size);
  put_signed(out, summary.stamp.modified);
  put_signed(out, summary.stamp.changed);
  put_fixed(out, summary.keys_hash);
  put_fixed(out, summary.table_hash);
  put_string(out, summary.damage);
  put_string(out, summary.warning);
  put_varint(out, summary.layouts.size());
  for (const Layout& layout : summary.layouts) {
    put_varint(out, layout.samples);
    put_varint(out, layout.fields.size());
    for (const std::string& field : layout.fields) put_string(out, field);
  }
}

Summary take_summary(Cursor& cursor, uint64_t table_bytes) {
  Summary summary;
  summary.path = cursor.string();
  summary.stamp.size = cursor.varint();
  summary.stamp.modified = cursor.signed_varint();
  summary.stamp.changed = cursor.signed_varint();
  summary.keys_hash = cursor.fixed<uint64_t>();
  summary.table_hash = cursor.fixed<uint64_t>();
  summary.damage = cursor.string();
  summary.warning = cursor.string();
  for (uint64_t layouts = cursor.varint(); layouts > 0; --layouts) {
    Layout& layout = summary.layouts.emplace_back();
    layout.samples = cursor.varint();
    require(layout.samples <= table_bytes / sizeof(uint32_t) - summary.samples);
    summary.samples += layout.samples;
    for (uint64_t fields = cursor.varint(); fields > 0; --fields) {
      layout.fields.emplace_back(cursor.string());
    }
    layout.fields.shrink_to_fit();
    require(std::ranges::adjacent_find(layout.fields, std::greater_equal()) == layout.fields.end());
  }
  return summary;
}

}  // namespace

std::string encode_segment(std::span<const EntryView> entries) {
  std::string directory;
  size_t table_bytes = 0;
  for (const auto& [summary, table] : entries) {
    put_varint(directory, table.size());
    put_summary(directory, summary);
    table_bytes += table.size();
  }
  std::string out(kMagic);
  put_fixed(out, kFormatVersion);
  put_fixed(out, hash_bytes(directory));
  put_string(out, directory);
  out.reserve(out.size() + table_bytes);
  for (const EntryView& entry : entries) out += entry.table;
  return out;
}

Segment::Segment(std::string path, bool disposable)
    : mapping_(std::make_unique<io::Mapping>(path)) {
  if (disposable) disposable_path_ = std::move(path);
  try {
    parse(mapping_->bytes());
  } catch (const DataError&) {
    discard();
    throw;
  }
}

Segment::Segment(std::string bytes) : owned_(std::move(bytes)) { parse(owned_); }

void Segment::discard() const {
  if (!disposable_path_.empty()) unlink(disposable_path_.c_str());
}

void Segment::parse(std::string_view bytes) {
  constexpr size_t kLongestHead = 32;
  const std::string start = io::copy_mapped(bytes.substr(0, kLongestHead));
  Cursor head(start);
  require(head.take(kMagic.size()) == kMagic);
  if (const auto version = head.fixed<uint32_t>(); version != kFormatVersion) {
    throw DataError("the index has format version " + std::to_string(version) +
                    ", and this pyshard reads version " + std::to_string(kFormatVersion));
  }
  const auto hash = head.fixed<uint64_t>();
  const uint64_t directory_bytes = head.varint();
  Cursor file(bytes.substr(start.size() - head.rest().size()));
  const std::string summaries = io::copy_mapped(file.take(directory_bytes));
  require(hash_bytes(summaries) == hash);
  Cursor directory(summaries);
  while (!directory.rest().empty()) {
    const std::string_view table = file.take(directory.varint());
    entries_.push_back({take_summary(directory, table.size()), table});
  }
  require(file.rest().empty());
  entries_.shrink_to_fit();
}

}  // namespace pyshard::index
