#include "engine/thread_pool.h"

#include <stdexcept>
#include <utility>

namespace pyshard::engine {

ThreadPool::ThreadPool(int threads) {
  if (threads < 1) throw std::invalid_argument("a pool needs a thread");
  try {
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { serve(); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    for (const auto& job : jobs_) job->cancel();
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::submit(std::shared_ptr<Job> job) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  wake_.notify_all();
}

void ThreadPool::serve() {
  for (;;) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    const std::shared_ptr<Job> job = jobs_.front();
    lock.unlock();
    job->work();
    lock.lock();
    if (!jobs_.empty() && jobs_.front() == job) jobs_.pop_front();
    lock.unlock();  // Before `job` goes: it may be the last owner, and slow to destroy.
  }
}

}  // namespace pyshard::engine
