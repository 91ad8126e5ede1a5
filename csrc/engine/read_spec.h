#pragma once

#include <memory>
#include <vector>

#include "engine/probe.h"
#include "image/mask.h"
#include "image/pipeline.h"
#include "index/index.h"

namespace pyshard::engine {

struct FieldSpec {
  index::Sources sources;
  std::shared_ptr<const image::Pipeline> pipeline;  // Null for members that are only read.
  std::shared_ptr<const Probe> probe = nullptr;
  std::shared_ptr<const image::MaskPipeline> mask = nullptr;
  std::optional<size_t> leader = std::nullopt;  // The field whose moves it follows.
  bool takes_all = false;  // Each of its sources that a sample has, and not only the first.

  size_t views() const { return pipeline ? pipeline->shapes().size() : (mask ? 1 : 0); }
  size_t slot_bytes(size_t view) const {
    return mask ? mask->slot_bytes() : pipeline->slot_bytes(view);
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
        if (!spec.takes_all) break;
        match = index::match(*sample.record.layout, spec.sources, match->source + 1);
      }
    }
    return wanted;
  }
};

}  // namespace pyshard::engine
