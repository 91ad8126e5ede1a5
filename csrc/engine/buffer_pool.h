#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <span>

namespace pyshard::engine {

// Anonymous memory, in huge pages where the system grants them.
class Pages {
 public:
  explicit Pages(size_t bytes);
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  std::span<uint8_t> bytes() const { return usable_; }

 private:
  std::span<uint8_t> mapped_;
  std::span<uint8_t> usable_;
};

// Keeps a few batch buffers for reuse, because faulting in a fresh one costs as much as decoding
// into it. Any thread may use it, also after fork. Create it with std::make_shared.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  // The sole owner of a buffer. It gives the buffer back when it dies, if the pool still lives.
  class Lease {
   public:
    Lease(std::weak_ptr<BufferPool> pool, std::list<Pages> pages, size_t size)
        : pool_(std::move(pool)), pages_(std::move(pages)), size_(size) {}
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    std::span<uint8_t> bytes() const { return pages_.front().bytes().first(size_); }

   private:
    std::weak_ptr<BufferPool> pool_;
    std::list<Pages> pages_;  // One node, so that giving it back cannot fail.
    size_t size_;
  };

  explicit BufferPool(size_t most_kept) : most_kept_(most_kept) {}

  std::unique_ptr<Lease> take(size_t bytes);

 private:
  const size_t most_kept_;
  std::list<Pages> free_;  // Guarded by shared_state_mutex(). The latest is first.
};

}  // namespace pyshard::engine
