#include <algorithm>
#include <chrono>

#include "bindings/jobs.h"
#include "engine/batch_job.h"
#include "engine/buffer_pool.h"
#include "engine/scan_job.h"
#include "engine/seek_job.h"
#include "engine/thread_pool.h"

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

FieldSpec make_field(index::Sources sources, std::shared_ptr<FieldOperation> operation,
                     std::optional<size_t> leader, bool reads_all) {
  return {std::move(sources), std::move(operation), leader, reads_all};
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

bool has_ended(const JobHandle& handle, int timeout_ms) {
  Job& job = *handle.job();
  const std::chrono::milliseconds timeout(timeout_ms);
  return job.wait(0ms) || (timeout > 0ms && without_gil([&] { return job.wait(timeout); }));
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

  py::class_<FieldOperation, std::shared_ptr<FieldOperation>>(module, "FieldOperation")
      .def_property_readonly("views", &FieldOperation::views);
  py::class_<io::SampleCache, std::shared_ptr<io::SampleCache>>(module, "SampleCache")
      .def(py::init<uint64_t, size_t, size_t>())
      .def_property_readonly("capacity", &io::SampleCache::capacity);
  module.def("image_operation", [](std::shared_ptr<image::Pipeline> pipeline,
                                   std::shared_ptr<io::SampleCache> seek_tables,
                                   std::shared_ptr<io::SampleCache> pixels, size_t cached_steps) {
    return image_operation(std::move(pipeline),
                           {std::move(seek_tables), std::move(pixels), cached_steps});
  });
  module.def("mask_operation", [](std::shared_ptr<image::MaskPipeline> mask) {
    return mask_operation(std::move(mask));
  });
  module.def("size_probe", size_probe);
  module.def("json_probe", [](const std::vector<std::pair<std::string, int64_t>>& steps) {
    std::vector<JsonStep> path;
    path.reserve(steps.size());
    for (const auto& [name, index] : steps) path.push_back({name, index});
    return json_probe(std::move(path));
  });

  py::class_<FieldSpec>(module, "FieldSpec")
      .def(py::init(&make_field), py::arg("sources"), py::arg("operation") = py::none(),
           py::arg("leader") = py::none(), py::arg("reads_all") = false);
  py::class_<ReadSpec, std::shared_ptr<ReadSpec>>(module, "ReadSpec")
      .def(py::init(&make_spec))
      .def("uses_seek_tables", [](const ReadSpec& self) {
        return std::ranges::any_of(self.fields, &FieldSpec::uses_seek_tables);
      });
  py::class_<BatchHandle, JobHandle>(module, "BatchJob")
      .def(py::init(&make_batch))
      .def("sample_with_bad_seek_table",
           [](const BatchHandle& self) { return self.as<BatchJob>().sample_with_bad_seek_table(); })
      .def("timings", [](const BatchHandle& self) {
        const Timings timings = self.as<BatchJob>().timings();
        return py::make_tuple(timings.seconds, timings.reading_seconds, timings.slow_reads,
                              timings.seek_table_hits, timings.pixel_cache_hits);
      });
}

}  // namespace

void bind_engine(py::module_& module) {
  bind_jobs(module);
  bind_fetch(module);
  bind_image_job(module);
  bind_results(module);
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
