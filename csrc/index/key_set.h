#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pyshard::index {

// Distinct keys, numbered as they first arrive. Each takes its bytes and 20 to 30 more.
// Any number of threads may read it while none adds.
class KeySet {
 public:
  using Keys = std::span<const std::string_view>;

  // With `by_number`, the leading zeros of a key that is all digits do not count.
  explicit KeySet(bool by_number = false) : by_number_(by_number) {}

  size_t size() const { return bounds_.size() - 1; }
  // For so many in all.
  void make_room(size_t keys);
  // Valid until the next add().
  std::string_view key(size_t number) const;
  // Each key's number, which is an earlier one if the key is known.
  std::vector<int64_t> add(Keys keys);
  // Each key's number, or -1.
  std::vector<int64_t> find(Keys keys) const;

 private:
  // Calls `use` with each key and its slot: the one that holds it, or the empty one where it
  // belongs. Slots and keys are fetched ahead, since nearly each is a cache miss.
  template <typename Use>
  std::vector<int64_t> with_slots(Keys keys, Use use) const;

  bool by_number_;
  std::string text_;
  std::vector<size_t> bounds_{0};  // Of the keys in text_.
  // Open addressing. A slot is 0, or the top of a key's hash over its number plus 1.
  std::vector<uint64_t> slots_ = std::vector<uint64_t>(16);
};

}  // namespace pyshard::index
