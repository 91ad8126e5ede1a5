#pragma once

#include <chrono>
#include <memory>
#include <stdexcept>
#include <utility>

#include "base/fork.h"
#include "bindings/bindings.h"
#include "bindings/gil.h"
#include "engine/fetch.h"

namespace pyshard::bindings {

// Keeps an object of the parent process from ever being destroyed. See Note [Fork].
template <typename T>
void abandon(T object) {
  [[maybe_unused]] const T* leaked = new T(std::move(object));
}  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks)

// Python's hold on a job, and on the memory that the job writes. See Note [Buffer lifetime].
class JobHandle {
 public:
  explicit JobHandle(std::shared_ptr<engine::Job> job, py::object memory = py::none())
      : job_(std::move(job)), memory_(std::move(memory)) {}
  JobHandle(const JobHandle&) = delete;
  JobHandle& operator=(const JobHandle&) = delete;

  virtual ~JobHandle() {
    if (origin_.inherited()) {
      abandon(std::move(job_));
      return;
    }
    job_->cancel();
    if (job_->wait(std::chrono::milliseconds(0))) return;
    const WithoutGil released;
    while (!job_->wait(std::chrono::seconds(1))) continue;
  }

  const std::shared_ptr<engine::Job>& job() const {
    if (origin_.inherited()) throw std::runtime_error("this job belongs to the parent process");
    return job_;
  }

  template <typename T>
  T& as() const {
    return static_cast<T&>(*job());
  }

 private:
  Origin origin_;
  std::shared_ptr<engine::Job> job_;
  py::object memory_;
};

struct BatchHandle final : JobHandle {
  using JobHandle::JobHandle;
};

struct FetchHandle final : JobHandle {
  using JobHandle::JobHandle;
};

// From a sequence of FetchHandles.
engine::Fetches fetches_of(const py::handle& handles);

}  // namespace pyshard::bindings
