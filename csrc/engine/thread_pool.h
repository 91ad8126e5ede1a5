#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "engine/job.h"

namespace pyshard::engine {

// Works through jobs in the order given. A thread moves on to the next job as soon as the last
// task of one has been started, so none waits for a batch's slowest image. See Note [Fork].
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  // Cancels the jobs that are left, and joins the threads.
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  // With `first` it goes ahead of the others.
  void submit(std::shared_ptr<Job> job, bool first = false);

 private:
  void serve();
  void stop();

  std::mutex mutex_;  // Guards jobs_, working_on_ and stopping_.
  std::condition_variable wake_;
  std::deque<std::shared_ptr<Job>> jobs_;
  std::vector<Job*> working_on_;  // Once for each thread. These may have left jobs_.
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace pyshard::engine
