#include "engine/buffer_pool.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

namespace pyshard::engine {
namespace {

// Fresh pages are zero, so a mark tells a reused buffer.
TEST_CASE("a pool keeps the latest buffers, up to its bound, for requests that fit") {
  const auto pool = std::make_shared<BufferPool>(2);
  std::vector<std::unique_ptr<BufferPool::Lease>> leases;
  for (uint8_t mark = 1; mark <= 3; ++mark) leases.emplace_back(pool->take(100))->bytes()[0] = mark;
  for (auto& lease : leases) lease.reset();
  const auto larger = pool->take(101);
  CHECK(larger->bytes()[0] == 0);
  for (const int mark : {3, 0}) {  // The larger one has taken the place of the oldest.
    const auto bytes = leases.emplace_back(pool->take(50))->bytes();
    CHECK(bytes.size() == 50);
    CHECK(bytes[0] == mark);
  }
}

TEST_CASE("a lease outlives its pool") {
  constexpr size_t kBytes = (size_t{2} << 20) + 1;
  const auto lease = std::make_shared<BufferPool>(1)->take(kBytes);
  std::ranges::fill(lease->bytes(), 7);
  CHECK(std::ranges::count(lease->bytes(), 7) == kBytes);
}

TEST_CASE("threads never hold the same buffer") {
  const auto pool = std::make_shared<BufferPool>(2);
  std::atomic<int> intact = 0;
  std::vector<std::thread> threads;
  for (uint8_t mark = 1; mark <= 4; ++mark) {
    threads.emplace_back([&, mark] {
      for (int i = 0; i < 200; ++i) {
        const auto lease = pool->take(64);
        std::ranges::fill(lease->bytes(), mark);
        std::this_thread::yield();
        intact += std::ranges::count(lease->bytes(), mark) == 64;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(intact == 800);
}

}  // namespace
}  // namespace pyshard::engine
