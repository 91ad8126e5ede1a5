// Probes pick a small value out of a member, on the threads that read it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace pyshard::engine {

struct Finding {
  struct Absent {};  // The member is sound, and has no such value.
  std::variant<Absent, std::nullptr_t, bool, int64_t, double, std::string, std::vector<Finding>>
      value;
};

// A probe takes only the plain cases. Where it finds nothing, Python gets the member's bytes, and
// has the last word on what they mean or on what is wrong with them. Any thread may call it.
class Probe {
 public:
  virtual ~Probe() = default;

  // Whether it is worth trying on a member's first bytes alone.
  virtual bool takes_heads() const { return false; }
  virtual std::optional<Finding> find(std::string_view bytes, bool is_whole) const = 0;
};

// An image's height and width.
std::shared_ptr<Probe> size_probe(bool exif_orientation);

struct JsonStep {
  std::string name;  // In an object.
  int64_t index;     // In an array, or -1.
};

// The value at a path, unless it holds an object. Null in a build without simdjson.
std::shared_ptr<Probe> json_probe(std::vector<JsonStep> path);
// Empty in such a build.
std::string json_library();

}  // namespace pyshard::engine
