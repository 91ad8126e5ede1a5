#pragma once

#include <memory>
#include <vector>

#include "image/pipeline.h"
#include "index/index.h"

namespace pyshard::engine {

struct Column {
  index::Sources sources;
  std::shared_ptr<const image::Pipeline> pipeline;  // Null for members that are only read.
};

// A member that supplies a column.
struct Wanted {
  size_t column;
  index::Match match;
  tar::Extent extent;
};

// What to take from each sample of an index. Immutable.
struct Plan {
  std::shared_ptr<const index::Index> index;
  std::vector<Column> columns;

  // Throws DataError on a malformed record.
  std::vector<Wanted> members_of(const index::Index::Located& sample) const {
    const auto extents = sample.record.extents(index->summary(sample.shard).stamp.size);
    std::vector<Wanted> wanted;
    for (size_t column = 0; column < columns.size(); ++column) {
      if (const auto match = index::match(*sample.record.layout, columns[column].sources)) {
        wanted.push_back({column, *match, extents[match->member]});
      }
    }
    return wanted;
  }
};

}  // namespace pyshard::engine
