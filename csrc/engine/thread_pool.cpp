#include "engine/thread_pool.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>

namespace pyshard::engine {

ThreadPool::ThreadPool(int threads) {
  if (threads < 1) throw std::invalid_argument("a pool needs a thread");
  working_on_.reserve(threads);
  try {
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { serve(); });
  } catch (const std::system_error& error) {
    stop();
    throw std::runtime_error("cannot start " + std::to_string(threads) + " threads (" +
                             error.what() +
                             "); allow the process more memory or threads, or lower num_threads, "
                             "or connections in storage_options");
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
    for (Job* job : working_on_) job->cancel();
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::submit(std::shared_ptr<Job> job, bool first) {
  const size_t tasks = std::max<size_t>(job->tasks(), 1);
  {
    const std::lock_guard lock(mutex_);
    jobs_.insert(first ? jobs_.begin() : jobs_.end(), std::move(job));
  }
  // On a large machine, waking all for a small batch would cost more than its images do.
  if (tasks >= threads_.size()) return wake_.notify_all();
  for (size_t i = 0; i < tasks; ++i) wake_.notify_one();
}

void ThreadPool::serve() {
  for (;;) {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    const std::shared_ptr<Job> job = jobs_.front();
    working_on_.push_back(job.get());
    lock.unlock();
    job->work();
    lock.lock();
    working_on_.erase(std::ranges::find(working_on_, job.get()));
    if (!jobs_.empty() && jobs_.front() == job) jobs_.pop_front();
    lock.unlock();  // Before `job` goes: it may be the last owner, and slow to destroy.
  }
}

}  // namespace pyshard::engine
