// Bytes for each sample, in memory that the processes of one machine share.
//
// Note [Sample cache]
// The memory is a System V segment that is marked for deletion as soon as it exists. Linux still
// lets other processes attach it, and frees it when the last of them ends, however that happens.
// The cache does not count towards /dev/shm, which containers keep small. Pages are allocated when
// they are first written. Where this does not work, only forked children share the cache.
//
// Entries are appended, and a slot in a hash table then points to them. There are no locks, so a
// process that is killed can only waste the entry that it was writing. Nothing in the memory is
// trusted: `find` stays within bounds whatever it holds, and callers verify what they get.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

namespace pyshard::io {

// Any thread may use it.
class SampleCache {
 public:
  // Joins this user's cache of that name, or creates one of about `bytes`, with slots for
  // `entries`. If the system has no memory to give, the cache stays empty.
  SampleCache(uint64_t name, size_t bytes, size_t entries);
  ~SampleCache();
  SampleCache(const SampleCache&) = delete;
  SampleCache& operator=(const SampleCache&) = delete;

  // Empty if there is no such entry.
  std::string_view find(uint64_t key) const;
  bool has_room(size_t bytes) const;
  // Calls `write` with the memory of a new entry, which replaces any other with that key. It does
  // nothing if the cache is full.
  void store(uint64_t key, size_t bytes, const std::function<void(char*)>& write) const;
  size_t capacity() const { return memory_.size(); }

 private:
  struct Header;

  bool open_segment(uint64_t name, size_t bytes);
  Header& header() const;
  uint64_t& slot(uint64_t key, size_t probe) const;
  // The key and the size of an entry come before it.
  std::string_view entry_at(uint64_t slot, uint64_t key) const;
  // A slot is free for a key if it is empty, or has that key's old entry.
  bool is_free(uint64_t slot, uint64_t key) const {
    return slot == 0 || !entry_at(slot, key).empty();
  }
  uint64_t* free_slot(uint64_t key) const;
  size_t first_entry() const;

  std::span<char> memory_;
  size_t slots_;
  bool is_segment_ = false;
};

}  // namespace pyshard::io
