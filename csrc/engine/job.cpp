#include "engine/job.h"

#include "base/error.h"

namespace pyshard::engine {

void Job::work() {
  std::unique_lock lock(mutex_);
  while (!stopped_ && next_ < tasks_) {
    const size_t task = next_++;
    ++running_;
    lock.unlock();
    std::exception_ptr failure;
    try {
      run(task);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    lock.lock();
    --running_;
    if (failure && (!failure_ || task < failed_task_)) {
      failure_ = failure;
      failed_task_ = task;
      stopped_ = true;
    }
  }
  if (done()) finished_.notify_all();
}

void Job::cancel() {
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  if (done()) finished_.notify_all();
}

bool Job::wait(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (timeout.count() == 0) return done();  // A timed wait would sleep for the timer's slack.
  return finished_.wait_for(lock, timeout, [&] { return done(); });
}

void Job::check() const {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  if (running_ > 0 || next_ < tasks_) throw Cancelled();
}

}  // namespace pyshard::engine
