#include "io/sample_cache.h"

#include <doctest/doctest.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <string>
#include <thread>
#include <vector>

#include "base/hash.h"

namespace pyshard::io {
namespace {

uint64_t new_name() {
  static int count = 0;
  return combine(getpid(), ++count);
}

std::string value_of(uint64_t key) { return std::string(1 + key % 300, static_cast<char>(key)); }

void store(const SampleCache& cache, uint64_t key, const std::string& value) {
  cache.store(key, value.size(), [&](char* out) { std::ranges::copy(value, out); });
}

TEST_CASE("threads that race to fill a cache find only whole entries") {
  constexpr int kKeys = 2000;
  // One cache is too small, so that threads also race for its last bytes.
  for (const size_t bytes : {size_t{4} << 20, size_t{100'000}}) {
    const SampleCache cache(new_name(), bytes, kKeys);
    std::atomic<int> wrong = 0;
    std::vector<std::thread> threads;
    threads.reserve(4);
    for (int thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&, thread] {
        Random random(thread);
        for (int i = 0; i < 4 * kKeys; ++i) {
          const uint64_t key = combine(random.below(kKeys));
          const std::string_view found = cache.find(key);
          if (found.empty()) store(cache, key, value_of(key));
          wrong += !found.empty() && found != value_of(key) ? 1 : 0;
        }
      });
    }
    for (std::thread& thread : threads) thread.join();
    int kept = 0;
    for (int n = 0; n < kKeys; ++n) kept += cache.find(combine(n)) == value_of(combine(n)) ? 1 : 0;
    CHECK(wrong == 0);
    CHECK(kept > (bytes > 1 << 20 ? kKeys - 10 : kKeys / 10));
    CHECK((kept < kKeys / 2) == (bytes < 1 << 20));
  }
}

TEST_CASE("a cache is shared by name, and a new entry replaces the old one") {
  const uint64_t name = new_name();
  const SampleCache first(name, 1 << 20, 10);
  const SampleCache second(name, 1 << 20, 10);
  const SampleCache other(new_name(), 1 << 20, 10);
  store(first, 7, "old");
  store(second, 7, "new");
  CHECK(first.find(7) == "new");
  CHECK(other.find(7).empty());
}

}  // namespace
}  // namespace pyshard::io
