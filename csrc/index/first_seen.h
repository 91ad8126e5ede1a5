#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstdint>

#include "base/error.h"

namespace pyshard::index {

// For each shard, the time of modification at which it was first seen, or 0. A published index has
// no times, so these stand in. Forked workers share them.
class FirstSeen {
 public:
  using Time = std::atomic<int64_t>;
  static_assert(Time::is_always_lock_free);

  explicit FirstSeen(size_t shards) : bytes_((shards + 1) * sizeof(Time)) {
    void* zeros = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANON, -1, 0);
    if (zeros == MAP_FAILED) throw OutOfMemory(bytes_);
    times_ = static_cast<Time*>(zeros);
  }
  ~FirstSeen() { munmap(times_, bytes_); }
  FirstSeen(const FirstSeen&) = delete;
  FirstSeen& operator=(const FirstSeen&) = delete;

  Time& operator[](size_t shard) const { return times_[shard]; }

 private:
  size_t bytes_;
  Time* times_;
};

}  // namespace pyshard::index
