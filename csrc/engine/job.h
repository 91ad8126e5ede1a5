#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>

namespace pyshard::engine {

// Numbered tasks, which any number of threads take in order. See Note [Fork].
class Job {
 public:
  explicit Job(size_t tasks) : tasks_(tasks) {}
  virtual ~Job() = default;
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  size_t tasks() const { return tasks_; }
  // Runs tasks on the calling thread until none is left to start.
  void work();
  // Starts no more tasks. Those that are running go on: `wait` for them.
  virtual void cancel();
  // True once no task is running and none will start.
  bool wait(std::chrono::milliseconds timeout);
  // After `wait`: throws what the lowest failed task threw, or Cancelled if tasks were left out.
  // A failure leaves out the tasks after it, so the outcome does not depend on timing.
  void check() const;

 private:
  virtual void run(size_t task) = 0;
  bool done() const { return running_ == 0 && (stopped_ || next_ == tasks_); }

  const size_t tasks_;
  mutable std::mutex mutex_;  // Guards everything below.
  std::condition_variable finished_;
  size_t next_ = 0;
  size_t running_ = 0;
  bool stopped_ = false;
  std::exception_ptr failure_;
  size_t failed_task_ = 0;
};

}  // namespace pyshard::engine
