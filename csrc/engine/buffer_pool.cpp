#include "engine/buffer_pool.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/bytes.h"
#include "base/error.h"
#include "base/fork.h"

namespace pyshard::engine {

Pages::Pages(size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t alignment = bytes >= kHugePage ? kHugePage : 1;
  const size_t length = bytes + alignment;
  void* address = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (address == MAP_FAILED) throw OutOfMemory(bytes);
  mapped_ = {static_cast<uint8_t*>(address), length};
  const auto start = reinterpret_cast<uintptr_t>(address);
  usable_ = mapped_.subspan(round_up(start, alignment) - start, bytes);
#ifdef MADV_HUGEPAGE
  if (alignment > 1) madvise(usable_.data(), usable_.size(), MADV_HUGEPAGE);
#endif
}

Pages::~Pages() { munmap(mapped_.data(), mapped_.size()); }

BufferPool::Lease::~Lease() {
  const auto pool = pool_.lock();
  if (!pool) return;
  const std::lock_guard lock(shared_state_mutex());
  pool->free_.splice(pool->free_.begin(), pages_);
  if (pool->free_.size() > pool->most_kept_) {  // Unmapped with this lease, outside the lock.
    pages_.splice(pages_.end(), pool->free_, std::prev(pool->free_.end()));
  }
}

std::unique_ptr<BufferPool::Lease> BufferPool::take(size_t bytes) {
  std::list<Pages> taken;
  std::list<Pages> too_small;
  {
    const std::lock_guard lock(shared_state_mutex());
    const auto found = std::ranges::find_if(
        free_, [&](const Pages& pages) { return pages.bytes().size() >= bytes; });
    if (found != free_.end()) {
      taken.splice(taken.end(), free_, found);
    } else if (!free_.empty()) {
      // The new one takes its place, so many sizes cost no more than one.
      too_small.splice(too_small.end(), free_, std::prev(free_.end()));
    }
  }
  too_small.clear();
  if (taken.empty()) taken.emplace_back(bytes);
  return std::make_unique<Lease>(weak_from_this(), std::move(taken), bytes);
}

}  // namespace pyshard::engine
