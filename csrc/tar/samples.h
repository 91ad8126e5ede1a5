// Groups a tar's members into samples, by webdataset's rule for keys and fields.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "tar/members.h"

namespace pyshard::tar {

struct Field {
  std::string name;
  Extent extent;
};

struct Sample {
  std::string key;
  size_t first_field;
  size_t field_count;
};

// The whole samples of a shard, numbered as they first appear.
struct Shard {
  std::vector<Sample> samples;
  std::vector<Field> fields;  // Each sample's lie together, sorted by name.
  std::string damage;         // What makes this a bad shard, or empty.
  std::string warning;        // What its user should know although it is usable, or empty.

  std::span<const Field> fields_of(const Sample& sample) const {
    return std::span(fields).subspan(sample.first_field, sample.field_count);
  }
};

Shard group_samples(Listing listing);

}  // namespace pyshard::tar
