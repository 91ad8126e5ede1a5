// What a field does to its member natively, on the thread that has read it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "image/mask.h"
#include "image/pipeline.h"

namespace pyshard::engine {

// The sample has no member for the field.
struct Missing {};

// The member is bad.
struct Failure {
  std::string cause;
};

// The member as it is stored, for Python to decode.
struct Encoded {
  std::string bytes;
};

// A small value that a probe has picked out of the member.
struct Probed {
  struct Absent {};  // The member is valid, and has no such value.
  std::variant<Absent, std::nullptr_t, bool, int64_t, double, std::string, std::vector<Probed>>
      value;
};

// An image or a mask after its native steps.
struct Decoded {
  std::vector<image::Transformed> views;
  std::string encoded = {};  // The member, if the pipeline's options keep it.
  bool rejected_seek_table = false;
  bool used_seek_table = false;
  bool used_cached_pixels = false;
};

using Result = std::variant<Missing, Failure, Encoded, Probed, Decoded>;

struct Input {
  std::string_view bytes;
  bool is_whole = true;  // False for the first bytes of a member.
  uint64_t seed = 0;
  std::span<uint8_t* const> slots = {};  // Empty, or the memory for each view.
  const image::Geometry* leader = nullptr;
  std::string_view seek_table = {};
  uint64_t place = 0;  // Tells the members of an index apart.
};

// An operation handles only the common cases. Where it returns nothing, Python gets the member's
// bytes, and decides what they mean or what is wrong with them. Any thread may call it.
class FieldOperation {
 public:
  virtual ~FieldOperation() = default;

  // May throw DataError.
  virtual std::optional<Result> run(const Input& input) const = 0;

  // Whether it is worth running on a member's first bytes alone.
  virtual bool reads_header_only() const { return false; }
  virtual bool uses_seek_tables() const { return false; }
  // The number of images that it gives for each member.
  virtual size_t views() const { return 0; }
  // Throws std::invalid_argument unless all images of that view have one size.
  virtual size_t slot_bytes(size_t /*view*/) const { throw std::invalid_argument("no such view"); }
};

// Either cache may be null.
struct ImageCaches {
  std::shared_ptr<const io::SampleCache> seek_tables;
  std::shared_ptr<const io::SampleCache> pixels;
  size_t cached_steps =
      0;  // The pixels are kept as they are after so many steps, which draw nothing.
};

std::shared_ptr<FieldOperation> image_operation(std::shared_ptr<const image::Pipeline> pipeline,
                                                ImageCaches caches = {});
std::shared_ptr<FieldOperation> mask_operation(std::shared_ptr<const image::MaskPipeline> mask);

// Probes an image's height and width.
std::shared_ptr<FieldOperation> size_probe(bool exif_orientation);

struct JsonStep {
  std::string name;  // In an object.
  int64_t index;     // In an array, or -1.
};

// Probes the value at a path, unless it holds an object. Null in a build without simdjson.
std::shared_ptr<FieldOperation> json_probe(std::vector<JsonStep> path);
// Empty in such a build.
std::string json_library();

}  // namespace pyshard::engine
