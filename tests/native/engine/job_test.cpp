#include <doctest/doctest.h>

#include <atomic>
#include <functional>
#include <numeric>

#include "base/error.h"
#include "engine/thread_pool.h"

namespace pyshard::engine {
namespace {

using namespace std::chrono_literals;

class Calls final : public Job {
 public:
  Calls(size_t tasks, std::function<void(size_t)> call) : Job(tasks), call_(std::move(call)) {}

  void cancel() override {
    Job::cancel();
    cancelled = true;
  }

  std::atomic<bool> cancelled = false;

 private:
  void run(size_t task) override { call_(task); }

  std::function<void(size_t)> call_;
};

auto submit(ThreadPool& pool, size_t tasks, std::function<void(size_t)> call) {
  const auto job = std::make_shared<Calls>(tasks, std::move(call));
  pool.submit(job);
  return job;
}

void spin_until(const std::function<bool()>& done) {
  while (!done()) std::this_thread::yield();
}

TEST_CASE("one thread takes jobs and tasks in order") {
  std::vector<size_t> order;
  ThreadPool pool(1);
  std::shared_ptr<Job> last;
  for (size_t job = 0; job < 10; ++job) {
    last = submit(pool, 5, [&, job](size_t task) { order.push_back(5 * job + task); });
  }
  REQUIRE(last->wait(60s));
  std::vector<size_t> expected(50);
  std::iota(expected.begin(), expected.end(), 0);
  CHECK(order == expected);
}

TEST_CASE("many threads and the caller run each task once") {
  ThreadPool pool(8);
  for (size_t tasks = 0; tasks < 200; ++tasks) {
    std::vector<int> runs(tasks);
    const auto job = submit(pool, tasks, [&](size_t task) {
      std::this_thread::yield();
      ++runs[task];
    });
    job->work();
    REQUIRE(job->wait(60s));
    job->check();
    REQUIRE(runs == std::vector<int>(tasks, 1));
  }
}

TEST_CASE("a slow task does not hold up the next job") {
  std::atomic<bool> released = false;
  ThreadPool pool(2);
  const auto slow = submit(pool, 1, [&](size_t) { spin_until([&] { return released.load(); }); });
  CHECK(submit(pool, 3, [](size_t) {})->wait(60s));
  CHECK(!slow->wait(0ms));
  released = true;
}

TEST_CASE("cancelling starts no more tasks, and waits for those that run") {
  std::atomic<int> started = 0;
  std::atomic<bool> released = false;
  ThreadPool pool(3);
  const auto job = submit(pool, 100, [&](size_t) {
    ++started;
    spin_until([&] { return released.load(); });
  });
  spin_until([&] { return started == 3; });
  job->cancel();
  CHECK(!job->wait(1ms));
  released = true;
  REQUIRE(job->wait(60s));
  CHECK(started == 3);
  CHECK_THROWS_AS(job->check(), Cancelled);
}

TEST_CASE("the lowest failure wins, whichever comes first") {
  for (const size_t early : {0, 1}) {
    std::atomic<int> started = 0;
    std::atomic<bool> released = false;
    Calls job(10, [&](size_t task) {
      ++started;
      spin_until([&] { return task == early ? started == 2 : released.load(); });
      throw DataError(std::to_string(task));
    });
    const auto work = [&] {
      job.work();
      released = true;
    };
    std::thread other(work);
    work();
    other.join();
    CHECK(started == 2);
    CHECK_THROWS_WITH_AS(job.check(), "0", DataError);
  }
}

TEST_CASE("destroying a pool cancels its queue, and waits for the running task") {
  std::atomic<int> started = 0;
  bool finished = false;
  const auto queued = std::make_shared<Calls>(5, [&](size_t) { ++started; });
  {
    ThreadPool pool(1);
    submit(pool, 5, [&](size_t) {
      ++started;
      spin_until([&] { return queued->cancelled.load(); });
      finished = true;
    });
    pool.submit(queued);
    spin_until([&] { return started == 1; });
  }
  CHECK(finished);
  CHECK(started == 1);
  CHECK(queued->wait(0ms));
  CHECK_THROWS_AS(queued->check(), Cancelled);
}

TEST_CASE("destroying a pool cancels a job whose last task has been started") {
  std::atomic<bool> started = false;
  std::atomic<bool> passed = false;
  std::shared_ptr<Calls> job;
  job = std::make_shared<Calls>(1, [&](size_t) {
    started = true;
    spin_until([&] { return job->cancelled.load(); });
  });
  {
    ThreadPool pool(2);
    pool.submit(job);
    submit(pool, 1, [&](size_t) { passed = true; });
    spin_until([&] { return started && passed; });
  }
  CHECK(job->cancelled);
}

}  // namespace
}  // namespace pyshard::engine
