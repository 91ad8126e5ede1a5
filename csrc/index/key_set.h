#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "index/index.h"

namespace pyshard::index {

// Distinct keys, numbered as they first arrive. Each takes its bytes and 20 to 30 more.
// Any number of threads may read it while none adds.
class KeySet {
 public:
  size_t size() const { return bounds_.size() - 1; }
  // Valid until the next add().
  std::string_view key(size_t number) const;
  // Returns the key's number, which is an earlier one if the key is known.
  int64_t add(std::string_view key);
  // The number of each sample's key, or -1.
  std::vector<int64_t> match(const Index& index, std::span<const int64_t> samples) const;

 private:
  // The slot that holds the key, or the empty one where it belongs.
  size_t find(std::string_view wanted, uint64_t hash) const;
  void grow();

  std::string text_;
  std::vector<size_t> bounds_{0};  // Of the keys in text_.
  // Open addressing. A slot is 0, or the top of a key's hash over its number plus 1.
  std::vector<uint64_t> slots_ = std::vector<uint64_t>(16);
};

}  // namespace pyshard::index
