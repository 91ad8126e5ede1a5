#include "base/error.h"
#include "bindings/jobs.h"

namespace pyshard::bindings {
namespace {

using namespace engine;

std::unique_ptr<StretchHandle> make_stretch(const Plan& plan, const Array<int64_t>& samples,
                                            const Array<int64_t>& indices, BufferPool& pool) {
  const std::span numbers(samples.data(), samples.size());
  const std::span places(indices.data(), indices.size());
  return std::make_unique<StretchHandle>(without_gil([&] {
    return std::make_shared<Stretch>(plan.index, plan_reads(plan, numbers, places), pool);
  }));
}

// Piece, shard, begin and end, by first use.
py::list remote_pieces(const StretchHandle& self) {
  const auto& stretch = self.as<Stretch>();
  py::list found;
  for (const size_t number : stretch.order()) {
    const auto& [shard, range, first_use] = stretch.pieces()[number];
    if (!stretch.index().shard(shard).is_remote()) continue;
    found.append(py::make_tuple(number, shard, range.begin, range.end));
  }
  return found;
}

void fill(const StretchHandle& self, size_t piece, const py::buffer& buffer) {
  const py::buffer_info view = buffer.request();
  auto& stretch = self.as<Stretch>();
  without_gil([&] { stretch.fill(piece, contiguous_bytes(view)); });
}

void fail(const StretchHandle& self, size_t piece, const std::string& cause, int code) {
  self.as<Stretch>().fail(piece, std::make_exception_ptr(IoError("", cause, code)));
}

// Takes each piece from other stretches. Returns all the bytes, and the arguments for `fail`.
py::tuple copy_out(const StretchHandle& self, const py::sequence& handles) {
  auto& stretch = self.as<Stretch>();
  const Stretches sources = stretches_of(handles);
  std::vector<std::tuple<size_t, std::string, int>> failures;
  without_gil([&] {
    const std::atomic<bool> never = false;
    for (size_t number = 0; number < stretch.pieces().size(); ++number) {
      const auto& [shard, range, first_use] = stretch.pieces()[number];
      try {
        stretch.fill(number, wait_for(sources, shard, range.begin, range.end, never));
      } catch (const IoError& error) {
        failures.emplace_back(number, error.what(), error.code);
      }
    }
  });
  py::list failed;
  for (const auto& [number, cause, code] : failures) {
    failed.append(py::make_tuple(number, py::bytes(cause), code));
  }
  return py::make_tuple(py::bytes(stretch.bytes().data(), stretch.bytes().size()), failed);
}

void fill_all(const StretchHandle& self, const py::bytes& given) {
  auto& stretch = self.as<Stretch>();
  const std::string_view bytes = given;
  if (bytes.size() != stretch.bytes().size()) throw py::value_error("not the stretch's size");
  for (size_t number = 0; number < stretch.pieces().size(); ++number) {
    const Range& range = stretch.pieces()[number].range;
    stretch.fill(number, bytes.substr(range.place, range.end - range.begin));
  }
}

}  // namespace

Stretches stretches_of(const py::handle& handles) {
  Stretches stretches;
  for (const py::handle handle : handles) {
    stretches.push_back(std::static_pointer_cast<Stretch>(handle.cast<StretchHandle&>().job()));
  }
  return stretches;
}

void bind_stretch(py::module_& module) {
  py::class_<StretchHandle, JobHandle>(module, "Stretch")
      .def(py::init(&make_stretch))
      .def("size", [](const StretchHandle& self) { return self.as<Stretch>().bytes().size(); })
      .def("reads", [](const StretchHandle& self) { return self.as<Stretch>().pieces().size(); })
      .def("remote_pieces", remote_pieces)
      .def("needs", [](const StretchHandle& self, size_t shard, uint64_t begin,
                       uint64_t end) { return self.as<Stretch>().needs(shard, begin, end); })
      .def("fill", fill)
      .def("fail", fail)
      .def("copy_out", copy_out)
      .def("fill_all", fill_all)
      .def("wait_for_all", [](const StretchHandle& self, int timeout_ms) {
        const auto& stretch = self.as<Stretch>();
        return without_gil(
            [&] { return stretch.wait_for_all(std::chrono::milliseconds(timeout_ms)); });
      });
}

}  // namespace pyshard::bindings
