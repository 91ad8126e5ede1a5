#include "engine/operation.h"

#ifdef PYSHARD_SIMDJSON
#include <simdjson.h>

namespace pyshard::engine {
namespace {

using simdjson::dom::element;
using simdjson::dom::element_type;

// Each thread's parser keeps memory in proportion to this.
constexpr size_t kMaxDocumentBytes = size_t{1} << 20;
constexpr size_t kMaxDepth = 64;  // Below the limit that Python holds members to.

std::optional<element> follow(element from, const JsonStep& step) {
  std::optional<element> found;
  if (simdjson::dom::object object; from.get(object) == simdjson::SUCCESS) {
    for (const auto [name, value] : object) {
      if (name == step.name) found = value;  // Of equal names the last counts, as in Python.
    }
  } else if (element item; step.index >= 0 && from.at(step.index).get(item) == simdjson::SUCCESS) {
    found = item;
  }
  return found;
}

std::optional<Probed> value_of(element value) {
  switch (value.type()) {
    case element_type::NULL_VALUE:
      return Probed{nullptr};
    case element_type::BOOL:
      return Probed{value.get_bool().value_unsafe()};
    case element_type::INT64:
      return Probed{value.get_int64().value_unsafe()};
    case element_type::DOUBLE:
      return Probed{value.get_double().value_unsafe()};
    case element_type::STRING:
      return Probed{std::string(value.get_string().value_unsafe())};
    case element_type::ARRAY: {
      const simdjson::dom::array array = value.get_array().value_unsafe();
      std::vector<Probed> items;
      for (const element item : array) {
        auto probed = value_of(item);
        if (!probed) return std::nullopt;
        items.push_back(std::move(*probed));
      }
      return Probed{std::move(items)};
    }
    default:
      return std::nullopt;
  }
}

class JsonProbe final : public FieldOperation {
 public:
  explicit JsonProbe(std::vector<JsonStep> path) : path_(std::move(path)) {}

  // The whole document is checked. simdjson refuses NaN, huge numbers and lone surrogates.
  std::optional<Result> run(const Input& input) const override {
    const std::string_view bytes = input.bytes;
    thread_local simdjson::dom::parser parser(kMaxDocumentBytes);
    if (parser.max_depth() != kMaxDepth && parser.allocate(4096, kMaxDepth) != simdjson::SUCCESS) {
      return std::nullopt;
    }
    element value;
    if (bytes.size() > kMaxDocumentBytes ||
        parser.parse(bytes.data(), bytes.size()).get(value) != simdjson::SUCCESS) {
      return std::nullopt;
    }
    for (const JsonStep& step : path_) {
      const auto next = follow(value, step);
      if (!next) return Probed{};
      value = *next;
    }
    return value_of(value);
  }

 private:
  std::vector<JsonStep> path_;
};

}  // namespace

std::shared_ptr<FieldOperation> json_probe(std::vector<JsonStep> path) {
  return std::make_shared<JsonProbe>(std::move(path));
}

std::string json_library() {
  using namespace simdjson;
  return "simdjson " + std::to_string(SIMDJSON_VERSION_MAJOR) + "." +
         std::to_string(SIMDJSON_VERSION_MINOR) + ", " + get_active_implementation()->name();
}

}  // namespace pyshard::engine
#else
namespace pyshard::engine {

std::shared_ptr<FieldOperation> json_probe(std::vector<JsonStep> /*path*/) { return nullptr; }
std::string json_library() { return {}; }

}  // namespace pyshard::engine
#endif
