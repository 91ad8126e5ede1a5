#include <algorithm>
#include <chrono>

#include "bindings/jobs.h"
#include "engine/batch_job.h"
#include "engine/buffer_pool.h"
#include "engine/scan_job.h"
#include "engine/seek_job.h"
#include "engine/thread_pool.h"
#include "image/codecs/registry.h"

namespace pyshard::bindings {
namespace {

using namespace engine;
using namespace std::chrono_literals;

struct ScanHandle final : JobHandle {
  using JobHandle::JobHandle;
};

struct SeekHandle final : JobHandle {
  using JobHandle::JobHandle;
};

struct BatchHandle final : JobHandle {
  using JobHandle::JobHandle;
};

class PoolHandle {
 public:
  explicit PoolHandle(int threads) : threads_(threads) {}
  ~PoolHandle() { close(); }
  PoolHandle(const PoolHandle&) = delete;
  PoolHandle& operator=(const PoolHandle&) = delete;

  // The threads start with the first job in each process. The GIL guards this.
  void submit(const JobHandle& job, bool first) {
    if (origin_.inherited()) close();
    if (!pool_) pool_ = std::make_unique<ThreadPool>(threads_);
    pool_->submit(job.job(), first);
  }

  void close() {
    auto pool = std::move(pool_);
    const bool inherited = std::exchange(origin_, {}).inherited();
    if (!pool) return;
    if (inherited) return abandon(std::move(pool));
    without_gil([&] { pool.reset(); });
  }

 private:
  int threads_;
  Origin origin_;
  std::unique_ptr<ThreadPool> pool_;
};

std::shared_ptr<ReadSpec> make_spec(std::shared_ptr<index::Index> index,
                                    std::vector<FieldSpec> fields) {
  return std::make_shared<ReadSpec>(ReadSpec{std::move(index), std::move(fields)});
}

FieldSpec make_field(index::Sources sources, std::shared_ptr<image::Pipeline> pipeline,
                     std::shared_ptr<Probe> probe, std::shared_ptr<image::MaskPipeline> mask,
                     std::optional<size_t> leader, bool takes_all) {
  return {std::move(sources), std::move(pipeline), std::move(probe), std::move(mask), leader,
          takes_all};
}

std::unique_ptr<BatchHandle> make_batch(std::shared_ptr<ReadSpec> spec,
                                        const Array<int64_t>& samples, const Array<uint64_t>& seeds,
                                        const Array<int64_t>& rows, const py::tuple& slots,
                                        const py::sequence& fetches) {
  std::vector<Request> requests;
  requests.reserve(samples.size());
  for (py::ssize_t i = 0; i < samples.size(); ++i) {
    requests.push_back({samples.at(i), seeds.at(i), static_cast<size_t>(rows.at(i))});
  }
  std::vector<Slots> spans;
  for (const py::handle field : slots) {
    Slots& views = spans.emplace_back();
    for (const py::handle view : field.cast<py::tuple>()) views.push_back(writable_bytes(view));
  }
  return std::make_unique<BatchHandle>(
      std::make_shared<BatchJob>(std::move(spec), std::move(requests), std::move(spans),
                                 fetches_of(fetches)),
      slots);
}

// Lists what `convert` makes of each cell of a field: by request, and then by member.
template <typename Convert>
auto over_cells(Convert convert) {
  return [convert](const BatchHandle& handle, size_t field) {
    py::list values;
    for (Cell& cell : handle.as<BatchJob>().cells(field)) {
      values.append(convert(cell));
      for (Cell& further : cell.further) values.append(convert(further));
    }
    return values;
  };
}

std::vector<size_t> cell_counts(const BatchHandle& handle, size_t field) {
  std::vector<size_t> counts;
  for (const Cell& cell : handle.as<BatchJob>().cells(field))
    counts.push_back(1 + cell.further.size());
  return counts;
}

struct ToPython {
  py::object operator()(Finding::Absent /*absent*/) const { return py::ellipsis(); }
  py::object operator()(const std::vector<Finding>& items) const {
    py::list values;
    for (const Finding& item : items) values.append(std::visit(*this, item.value));
    return values;
  }
  py::object operator()(const auto& scalar) const { return py::cast(scalar); }
};

// Bytes for a member, a str for an error, None where it is missing; a probe's finding in a tuple of
// one; for a decoded image, its values, or True if they are in the slot.
py::object take_outcome(Cell& cell) {
  if (cell.error) return to_text(*cell.error);
  if (cell.finding) return py::make_tuple(std::visit(ToPython{}, cell.finding->value));
  if (const auto bytes = std::exchange(cell.bytes, std::nullopt)) return py::bytes(*bytes);
  return cell.views.empty() ? py::none() : take_values(cell.views);
}

// If a field's members are all there and of one size: the first, and how many of their first bytes
// are equal, up to `most`.
py::object alike_members(const BatchHandle& handle, size_t field, size_t most) {
  const std::span<Cell> cells = handle.as<BatchJob>().cells(field);
  const std::string first = cells.empty() ? "" : cells[0].bytes.value_or("");
  if (first.empty()) return py::none();
  std::string_view common = std::string_view(first).substr(0, most);
  for (const Cell& cell : cells) {
    if (!cell.bytes || cell.bytes->size() != first.size()) return py::none();
    common = {common.begin(), std::ranges::mismatch(common, *cell.bytes).in1};
  }
  return py::make_tuple(py::bytes(first), common.size());
}

// Fills these rows of `memory` with the ends of the members.
void take_ends(const BatchHandle& handle, size_t field, Array<uint8_t>& memory,
               const std::vector<py::ssize_t>& rows) {
  const auto size = static_cast<size_t>(memory.shape(1));
  std::vector<uint8_t*> places;
  places.reserve(rows.size());
  for (const py::ssize_t row : rows) places.push_back(memory.mutable_data(row));
  const std::span<Cell> cells = handle.as<BatchJob>().cells(field);
  without_gil([&] {
    for (size_t i = 0; i < cells.size(); ++i) {
      const std::string bytes = std::exchange(cells[i].bytes, std::nullopt).value_or("");
      std::memcpy(places.at(i), std::string_view(bytes).substr(bytes.size() - size).data(), size);
    }
  });
}

bool has_ended(const JobHandle& handle, int timeout_ms) {
  Job& job = *handle.job();
  const std::chrono::milliseconds timeout(timeout_ms);
  return job.wait(0ms) || without_gil([&] { return job.wait(timeout); });
}

void bind_jobs(py::module_& module) {
  py::class_<JobHandle>(module, "Job")
      .def("work",
           [](const JobHandle& self) {
             Job& job = *self.job();
             without_gil([&] { job.work(); });
           })
      .def("cancel", [](const JobHandle& self) { self.job()->cancel(); })
      .def("has_ended", has_ended)
      .def("wait", [](const JobHandle& self, int timeout_ms) {
        if (!has_ended(self, timeout_ms)) return false;
        self.job()->check();
        return true;
      });

  py::class_<ScanHandle, JobHandle>(module, "ScanJob")
      .def(py::init([](std::vector<std::string> paths) {
        return std::make_unique<ScanHandle>(std::make_shared<ScanJob>(std::move(paths)));
      }))
      .def("bytes_done", [](const ScanHandle& self) { return self.as<ScanJob>().bytes_done(); })
      .def("segment", [](const ScanHandle& self) {
        const auto& job = self.as<ScanJob>();
        return py::bytes(without_gil([&] { return job.segment(); }));
      });

  py::class_<SeekHandle, JobHandle>(module, "SeekJob")
      .def(py::init([](std::shared_ptr<index::Index> index, size_t shard) {
        return std::make_unique<SeekHandle>(std::make_shared<SeekJob>(std::move(index), shard));
      }))
      .def("bytes_done", [](const SeekHandle& self) { return self.as<SeekJob>().bytes_done(); })
      .def("section", [](const SeekHandle& self) {
        const auto& job = self.as<SeekJob>();
        return py::bytes(without_gil([&] { return job.section(); }));
      });

  const py::class_<Probe, std::shared_ptr<Probe>> probe(module, "Probe");
  module.def("size_probe", size_probe);
  module.def("json_probe", [](const std::vector<std::pair<std::string, int64_t>>& steps) {
    std::vector<JsonStep> path;
    path.reserve(steps.size());
    for (const auto& [name, index] : steps) path.push_back({name, index});
    return json_probe(std::move(path));
  });

  py::class_<FieldSpec>(module, "FieldSpec")
      .def(py::init(&make_field), py::arg("sources"), py::arg("pipeline") = py::none(),
           py::arg("probe") = py::none(), py::arg("mask") = py::none(),
           py::arg("leader") = py::none(), py::arg("takes_all") = false);
  py::class_<ReadSpec, std::shared_ptr<ReadSpec>>(module, "ReadSpec")
      .def(py::init(&make_spec))
      .def("uses_seek_tables", [](const ReadSpec& self) {
        const auto decodes = [](const auto& field) {
          return field.pipeline && !field.sources.empty();
        };
        return image::fast_jpeg_enabled() && std::ranges::any_of(self.fields, decodes);
      });
  py::class_<BatchHandle, JobHandle>(module, "BatchJob")
      .def(py::init(&make_batch))
      .def("sample_with_bad_seek_table",
           [](const BatchHandle& self) { return self.as<BatchJob>().sample_with_bad_seek_table(); })
      .def("timings",
           [](const BatchHandle& self) {
             const Timings timings = self.as<BatchJob>().timings();
             return py::make_tuple(timings.seconds, timings.reading_seconds, timings.slow_reads);
           })
      .def("cell_counts", cell_counts)
      .def("alike_members", alike_members)
      .def("take_ends", take_ends, py::arg(), py::arg().noconvert(), py::arg())
      .def("take_outcomes", over_cells(take_outcome))
      .def("take_encoded",
           over_cells([](Cell& cell) { return py::bytes(std::exchange(cell.encoded, {})); }))
      .def("sources", over_cells([](const Cell& cell) { return cell.source; }))
      .def("geometry", over_cells([](const Cell& cell) { return geometry_of(cell.views); }));
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_jobs(module);
  bind_fetch(module);
  bind_pixel_job(module);
  py::class_<PoolHandle>(module, "ThreadPool")
      .def(py::init<int>())
      .def("submit", &PoolHandle::submit, py::arg("job"), py::arg("first") = false)
      .def("close", &PoolHandle::close);

  py::class_<BufferPool::Lease>(module, "Lease", py::buffer_protocol())
      .def_buffer([](const BufferPool::Lease& lease) {
        return py::buffer_info(lease.bytes().data(), py::ssize_t_cast(lease.bytes().size()));
      });
  py::class_<BufferPool, std::shared_ptr<BufferPool>>(module, "BufferPool")
      .def(py::init<size_t>())
      .def("take", &BufferPool::take);
}

}  // namespace pyshard::bindings
