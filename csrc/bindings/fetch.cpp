#include "base/error.h"
#include "bindings/jobs.h"

namespace pyshard::bindings {
namespace {

using namespace engine;

std::unique_ptr<FetchHandle> make_fetch(const ReadSpec& spec, const Array<int64_t>& samples,
                                        const Array<int64_t>& indices, BufferPool& pool,
                                        bool sparing) {
  const std::span numbers(samples.data(), samples.size());
  const std::span places(indices.data(), indices.size());
  return std::make_unique<FetchHandle>(without_gil([&] {
    return std::make_shared<Fetch>(spec.index, plan_reads(spec, numbers, places, sparing), pool);
  }));
}

// Piece, shard, begin and end, by first use.
py::list remote_pieces(const FetchHandle& self) {
  const auto& fetch = self.as<Fetch>();
  py::list found;
  for (const size_t number : fetch.order()) {
    const auto& [shard, range, first_use] = fetch.pieces()[number];
    if (!fetch.index().shard(shard).is_remote()) continue;
    found.append(py::make_tuple(number, shard, range.begin, range.end));
  }
  return found;
}

void fill(const FetchHandle& self, size_t piece, const py::buffer& buffer) {
  const py::buffer_info view = buffer.request();
  auto& fetch = self.as<Fetch>();
  without_gil([&] { fetch.fill(piece, contiguous_bytes(view)); });
}

void fail(const FetchHandle& self, size_t piece, const std::string& cause, int code) {
  self.as<Fetch>().fail(piece, std::make_exception_ptr(IoError("", cause, code)));
}

// Takes each piece from other fetches. Returns all the bytes, and the arguments for `fail`.
py::tuple copy_out(const FetchHandle& self, const py::sequence& handles) {
  auto& fetch = self.as<Fetch>();
  const Fetches sources = fetches_of(handles);
  std::vector<std::tuple<size_t, std::string, int>> failures;
  without_gil([&] {
    const std::atomic<bool> never = false;
    for (size_t number = 0; number < fetch.pieces().size(); ++number) {
      const auto& [shard, range, first_use] = fetch.pieces()[number];
      try {
        fetch.fill(number, wait_for(sources, shard, range.begin, range.end, never));
      } catch (const IoError& error) {
        failures.emplace_back(number, error.what(), error.code);
      }
    }
  });
  py::list failed;
  for (const auto& [number, cause, code] : failures) {
    failed.append(py::make_tuple(number, py::bytes(cause), code));
  }
  return py::make_tuple(py::bytes(fetch.bytes().data(), fetch.bytes().size()), failed);
}

void fill_all(const FetchHandle& self, const py::bytes& given) {
  auto& fetch = self.as<Fetch>();
  const std::string_view bytes = given;
  if (bytes.size() != fetch.bytes().size()) throw py::value_error("not the fetch's size");
  for (size_t number = 0; number < fetch.pieces().size(); ++number) {
    const Range& range = fetch.pieces()[number].range;
    fetch.fill(number, bytes.substr(range.place, range.end - range.begin));
  }
}

}  // namespace

Fetches fetches_of(const py::handle& handles) {
  Fetches fetches;
  for (const py::handle handle : handles) {
    fetches.push_back(std::static_pointer_cast<Fetch>(handle.cast<FetchHandle&>().job()));
  }
  return fetches;
}

void bind_fetch(py::module_& module) {
  py::class_<FetchHandle, JobHandle>(module, "Fetch")
      .def(py::init(&make_fetch))
      .def("size", [](const FetchHandle& self) { return self.as<Fetch>().bytes().size(); })
      .def("reads", [](const FetchHandle& self) { return self.as<Fetch>().pieces().size(); })
      .def("remote_pieces", remote_pieces)
      .def("needs", [](const FetchHandle& self, size_t shard, uint64_t begin,
                       uint64_t end) { return self.as<Fetch>().needs(shard, begin, end); })
      .def("fill", fill)
      .def("fail", fail)
      .def("copy_out", copy_out)
      .def("fill_all", fill_all)
      .def("wait_for_all", [](const FetchHandle& self, int timeout_ms) {
        const auto& fetch = self.as<Fetch>();
        return without_gil(
            [&] { return fetch.wait_for_all(std::chrono::milliseconds(timeout_ms)); });
      });
}

}  // namespace pyshard::bindings
