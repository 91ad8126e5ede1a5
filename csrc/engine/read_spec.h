#pragma once

#include <memory>
#include <vector>

#include "engine/probe.h"
#include "image/pipeline.h"
#include "index/index.h"

namespace pyshard::engine {

struct FieldSpec {
  index::Sources sources;
  std::shared_ptr<const image::Pipeline> pipeline;  // Null for members that are only read.
  std::shared_ptr<const Probe> probe = nullptr;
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
      if (const auto match = index::match(*sample.record.layout, fields[field].sources)) {
        wanted.push_back({field, *match, extents[match->member]});
      }
    }
    return wanted;
  }
};

}  // namespace pyshard::engine
