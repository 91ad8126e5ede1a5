#include "io/sample_cache.h"

#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>

#include "base/bytes.h"

namespace pyshard::io {
namespace {

constexpr size_t kAlignment = 16;
constexpr size_t kEntryHeader = 2 * sizeof(uint64_t);
constexpr size_t kMostProbes = 32;
// A slot has the top bits of its key above the entry's offset, which counts in kAlignment.
constexpr int kOffsetBits = 40;
constexpr uint64_t kOffsetMask = (uint64_t{1} << kOffsetBits) - 1;
constexpr size_t kMostBytes = kOffsetMask * kAlignment;
// The remainder of a segment's size shows part of its name, so few others have to be looked into.
constexpr size_t kSizeUnit = size_t{1} << 16;

uint64_t read(const uint64_t& shared) { return __atomic_load_n(&shared, __ATOMIC_ACQUIRE); }

// On failure, `expected` becomes the current value.
bool exchange(uint64_t& shared, uint64_t& expected, uint64_t desired) {
  return __atomic_compare_exchange_n(&shared, &expected, desired, false, __ATOMIC_ACQ_REL,
                                     __ATOMIC_ACQUIRE);
}

size_t room_for(size_t bytes) { return round_up(kEntryHeader + bytes, kAlignment); }

// Allocates the pages in one call, which is cheaper than a fault for each. Before Linux 5.14, the
// call has no effect.
void allocate_pages([[maybe_unused]] std::span<char> bytes) {
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // The headers of older systems lack the name.
  static const size_t page = sysconf(_SC_PAGESIZE);
  const size_t into_page = reinterpret_cast<uintptr_t>(bytes.data()) % page;
  if (bytes.size() > 2 * page) {
    madvise(bytes.data() - into_page, bytes.size() + into_page, kPopulateWrite);
  }
#endif
}

}  // namespace

struct alignas(64) SampleCache::Header {
  uint64_t name;
  uint64_t created;  // The creation time. Processes use the oldest segment with their name.
  uint64_t used;     // The bytes that entries occupy.
};

SampleCache::SampleCache(uint64_t name, size_t bytes, size_t entries) : slots_(2 * entries + 1) {
  bytes = std::clamp(bytes, first_entry(), kMostBytes);
  is_segment_ = open_segment(name, bytes);
  if (!is_segment_) {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data != MAP_FAILED) memory_ = {static_cast<char*>(data), bytes};
  }
#ifdef MADV_DONTDUMP
  if (!memory_.empty()) madvise(memory_.data(), memory_.size(), MADV_DONTDUMP);
#endif
}

SampleCache::~SampleCache() {
  if (!memory_.empty()) is_segment_ ? shmdt(memory_.data()) : munmap(memory_.data(), capacity());
}

// See Note [Sample cache].
bool SampleCache::open_segment([[maybe_unused]] uint64_t name, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  const auto attach = [](int id) {
    void* data = shmat(id, nullptr, 0);
    return reinterpret_cast<intptr_t>(data) == -1 ? nullptr : static_cast<Header*>(data);
  };
  bytes = round_up(bytes, kSizeUnit) + name % kSizeUnit;
  const int own = shmget(IPC_PRIVATE, bytes, IPC_CREAT | SHM_NORESERVE | 0600);
  if (own < 0) return false;
  Header* oldest = attach(own);
  shmctl(own, IPC_RMID, nullptr);
  if (oldest == nullptr) return false;
  oldest->created = std::chrono::steady_clock::now().time_since_epoch().count();
  __atomic_store_n(&oldest->name, name, __ATOMIC_SEQ_CST);

  shm_info totals{};
  const int last = shmctl(0, SHM_INFO, reinterpret_cast<shmid_ds*>(&totals));
  for (int position = 0; position <= last; ++position) {
    shmid_ds segment{};
    const int id = shmctl(position, SHM_STAT, &segment);
    const bool is_candidate = id >= 0 && id != own && segment.shm_perm.cuid == geteuid() &&
                              (segment.shm_perm.mode & (SHM_DEST | 0777)) == (SHM_DEST | 0600) &&
                              segment.shm_segsz % kSizeUnit == name % kSizeUnit &&
                              segment.shm_segsz >= first_entry();
    Header* other = is_candidate ? attach(id) : nullptr;
    if (other == nullptr) continue;
    if (read(other->name) == name && other->created < oldest->created) {
      std::swap(other, oldest);
      bytes = segment.shm_segsz;
    }
    shmdt(other);
  }
  memory_ = {reinterpret_cast<char*>(oldest), bytes};
#endif
  return !memory_.empty();
}

SampleCache::Header& SampleCache::header() const {
  return *reinterpret_cast<Header*>(memory_.data());
}

size_t SampleCache::first_entry() const {
  return round_up(sizeof(Header) + slots_ * sizeof(uint64_t), kAlignment);
}

uint64_t& SampleCache::slot(uint64_t key, size_t probe) const {
  return reinterpret_cast<uint64_t*>(&header() + 1)[(key % slots_ + probe) % slots_];
}

std::string_view SampleCache::entry_at(uint64_t slot, uint64_t key) const {
  const size_t offset = (slot & kOffsetMask) * kAlignment;
  if (((slot ^ key) & ~kOffsetMask) != 0 || offset + kEntryHeader > capacity()) return {};
  const auto [stored_key, bytes] = load<std::array<uint64_t, 2>>(&memory_[offset]);
  if (stored_key != key || bytes > capacity() - offset - kEntryHeader) return {};
  return {memory_.data() + offset + kEntryHeader, bytes};
}

std::string_view SampleCache::find(uint64_t key) const {
  for (size_t probe = 0; probe < kMostProbes && !memory_.empty(); ++probe) {
    const uint64_t value = read(slot(key, probe));
    if (value == 0) break;
    if (const auto entry = entry_at(value, key); !entry.empty()) return entry;
  }
  return {};
}

bool SampleCache::has_room(size_t bytes) const {
  if (memory_.empty()) return false;
  const size_t all = capacity() - first_entry();
  return room_for(bytes) <= all - std::min<size_t>(read(header().used), all);
}

void SampleCache::store(uint64_t key, size_t bytes, const std::function<void(char*)>& write) const {
  if (!has_room(bytes) || free_slot(key) == nullptr) return;
  const size_t last = capacity() - first_entry() - room_for(bytes);
  uint64_t used = read(header().used);
  do {
    if (used > last) return;
  } while (!exchange(header().used, used, used + room_for(bytes)));

  const size_t offset = first_entry() + used / kAlignment * kAlignment;
  allocate_pages(memory_.subspan(offset, room_for(bytes)));
  const std::array<uint64_t, 2> key_and_size{key, bytes};
  std::memcpy(&memory_[offset], key_and_size.data(), kEntryHeader);
  write(memory_.data() + offset + kEntryHeader);

  const uint64_t desired = (key & ~kOffsetMask) | offset / kAlignment;
  while (uint64_t* slot = free_slot(key)) {
    uint64_t value = read(*slot);
    if (is_free(value, key) && exchange(*slot, value, desired)) return;
  }
}

uint64_t* SampleCache::free_slot(uint64_t key) const {
  for (size_t probe = 0; probe < kMostProbes; ++probe) {
    if (is_free(read(slot(key, probe)), key)) return &slot(key, probe);
  }
  return nullptr;
}

}  // namespace pyshard::io
