#pragma once

#include <memory>
#include <vector>

#include "engine/operation.h"
#include "index/index.h"

namespace pyshard::engine {

struct FieldSpec {
  index::Sources sources;
  std::shared_ptr<const FieldOperation> operation;  // Null for members that are only read.
  std::optional<size_t> leader = std::nullopt;      // The field whose moves it follows.
  bool reads_all = false;  // Each of its sources that a sample has, and not only the first.

  bool uses_seek_tables() const {
    return operation && !sources.empty() && operation->uses_seek_tables();
  }
};

// A member that supplies a field.
struct Wanted {
  size_t field;
  index::Match match;
  tar::Extent extent;
};

// What to take from each sample of an index. Immutable.
struct ReadSpec {
  std::shared_ptr<const index::Index> index;
  std::vector<FieldSpec> fields;

  // Throws DataError on a malformed record.
  std::vector<Wanted> members_of(const index::Index::Located& sample) const {
    const auto extents = sample.record.extents(index->summary(sample.shard).stamp.size);
    std::vector<Wanted> wanted;
    for (size_t field = 0; field < fields.size(); ++field) {
      const FieldSpec& spec = fields[field];
      auto match = index::match(*sample.record.layout, spec.sources);
      while (match) {
        wanted.push_back({field, *match, extents[match->member]});
        if (!spec.reads_all) break;
        match = index::match(*sample.record.layout, spec.sources, match->source + 1);
      }
    }
    return wanted;
  }
};

}  // namespace pyshard::engine
