// The results of jobs, as Python objects.
#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

#include "bindings/jobs.h"
#include "engine/batch_job.h"

namespace pyshard::bindings {
namespace {

using namespace engine;

struct FailureObject {
  py::str cause;
};

struct ProbedObject {
  py::object value;
  bool is_absent;
};

struct DecodedObject {
  py::list views;
  py::bytes encoded;
};

bool is_in_slots(const Decoded& decoded) { return decoded.views.front().values.data() == nullptr; }
bool is_absent(const Probed& probed) {
  return std::holds_alternative<Probed::Absent>(probed.value);
}

struct ValueToPython {
  py::object operator()(Probed::Absent /*absent*/) const { return py::none(); }
  py::object operator()(const std::vector<Probed>& items) const {
    py::list values;
    for (const Probed& item : items) values.append(std::visit(*this, item.value));
    return values;
  }
  py::object operator()(const auto& scalar) const { return py::cast(scalar); }
};

// It takes the memory out of each result.
struct ResultToPython {
  py::object operator()(Missing /*missing*/) const { return py::none(); }
  py::object operator()(Failure& failure) const {
    return py::cast(FailureObject{to_text(failure.cause)});
  }
  py::object operator()(Encoded& member) const {
    return py::bytes(std::exchange(member.bytes, {}));
  }
  py::object operator()(Probed& probed) const {
    return py::cast(ProbedObject{std::visit(ValueToPython{}, probed.value), is_absent(probed)});
  }
  py::object operator()(Decoded& decoded) const {
    return take_decoded(decoded.views, std::exchange(decoded.encoded, {}));
  }
};

// One field's cells in a job that has ended. Python keeps the job's handle alive.
class FieldResults {
 public:
  FieldResults(const BatchHandle& job, size_t field) : cells_(job.as<BatchJob>().cells(field)) {}

  py::list take() const {
    return by_member([](Cell& cell) { return std::visit(ResultToPython{}, cell.result); });
  }

  py::list sources() const {
    return by_member([](const Cell& cell) { return cell.source; });
  }

  py::list geometry() const {
    return by_member([](const Cell& cell) {
      const auto* decoded = std::get_if<Decoded>(&cell.result);
      return decoded == nullptr ? py::list() : geometry_of(decoded->views);
    });
  }

  py::list member_counts() const {
    py::list counts;
    for (const Cell& cell : cells_) counts.append(1 + cell.further.size());
    return counts;
  }

  bool are_in_slots() const { return all<Decoded>(is_in_slots); }

  py::object probed_values() const {
    if (!all<Probed>(std::not_fn(is_absent))) return py::none();
    return by_member([](const Cell& cell) {
      return std::visit(ValueToPython{}, std::get<Probed>(cell.result).value);
    });
  }

  py::object first_of_equal_size(size_t max_prefix) const {
    const auto* first = cells_.empty() ? nullptr : std::get_if<Encoded>(&cells_[0].result);
    if (first == nullptr) return py::none();
    std::string_view prefix = std::string_view(first->bytes).substr(0, max_prefix);
    const bool have_one_size = all<Encoded>([&](const Encoded& member) {
      prefix = {prefix.begin(), std::ranges::mismatch(prefix, member.bytes).in1};
      return member.bytes.size() == first->bytes.size();
    });
    if (!have_one_size) return py::none();
    return py::make_tuple(py::bytes(first->bytes), prefix.size());
  }

  void take_ends(Array<uint8_t>& memory, const std::vector<py::ssize_t>& rows) const {
    const auto size = static_cast<size_t>(memory.shape(1));
    std::vector<uint8_t*> targets;
    targets.reserve(rows.size());
    for (const py::ssize_t row : rows) targets.push_back(memory.mutable_data(row));
    without_gil([&] {
      for (size_t i = 0; i < cells_.size(); ++i) {
        const std::string bytes = std::move(std::get<Encoded>(cells_[i].result).bytes);
        const std::string_view end = std::string_view(bytes).substr(bytes.size() - size);
        std::memcpy(targets.at(i), end.data(), size);
      }
    });
  }

 private:
  template <typename Kind>
  bool all(auto predicate) const {
    return std::ranges::all_of(cells_, [&](const Cell& cell) {
      const auto* result = std::get_if<Kind>(&cell.result);
      return result != nullptr && predicate(*result);
    });
  }

  py::list by_member(auto convert) const {
    py::list values;
    for (Cell& cell : cells_) {
      values.append(convert(cell));
      for (Cell& further : cell.further) values.append(convert(further));
    }
    return values;
  }

  std::span<Cell> cells_;
};

}  // namespace

py::list geometry_of(const std::vector<image::Transformed>& views) {
  py::list rows;
  for (const image::Transformed& view : views) {
    rows.append(py::cast(view.geometry, py::return_value_policy::copy));
  }
  return rows;
}

py::object take_decoded(std::vector<image::Transformed>& views, const std::string& encoded) {
  DecodedObject decoded{py::list(), py::bytes(encoded)};
  for (auto& [geometry, values, bytes] : views) {
    if (values.data() == nullptr) continue;
    auto owned = std::make_unique<Buffer>(std::move(values));
    const py::capsule owner(owned.get(), [](void* buffer) { delete static_cast<Buffer*>(buffer); });
    const Array<uint8_t> flat(py::ssize_t_cast(bytes), owned.release()->data(), owner);
    decoded.views.append(py::make_tuple(flat, geometry.size.height, geometry.size.width));
  }
  return py::cast(std::move(decoded));
}

void bind_results(py::module_& module) {
  py::class_<FailureObject>(module, "Failure").def_readonly("cause", &FailureObject::cause);
  py::class_<ProbedObject>(module, "Probed")
      .def_readonly("value", &ProbedObject::value)
      .def_readonly("is_absent", &ProbedObject::is_absent);
  py::class_<DecodedObject>(module, "Decoded")
      .def_readonly("views", &DecodedObject::views)
      .def_readonly("encoded", &DecodedObject::encoded);
  py::class_<FieldResults>(module, "FieldResults")
      .def(py::init<const BatchHandle&, size_t>(), py::keep_alive<1, 2>())
      .def("take", &FieldResults::take)
      .def("sources", &FieldResults::sources)
      .def("geometry", &FieldResults::geometry)
      .def("member_counts", &FieldResults::member_counts)
      .def("are_in_slots", &FieldResults::are_in_slots)
      .def("probed_values", &FieldResults::probed_values)
      .def("first_of_equal_size", &FieldResults::first_of_equal_size)
      .def("take_ends", &FieldResults::take_ends, py::arg().noconvert(), py::arg());
}

}  // namespace pyshard::bindings
