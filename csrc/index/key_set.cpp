#include "index/key_set.h"

#include "base/hash.h"

namespace pyshard::index {
namespace {

constexpr uint64_t kNumberMask = (uint64_t{1} << 40) - 1;

uint64_t slot_for(uint64_t hash, size_t number) { return (hash & ~kNumberMask) | (number + 1); }
int64_t number_in(uint64_t slot) { return static_cast<int64_t>(slot & kNumberMask) - 1; }

}  // namespace

std::string_view KeySet::key(size_t number) const {
  const size_t begin = bounds_.at(number);
  return std::string_view(text_).substr(begin, bounds_.at(number + 1) - begin);
}

int64_t KeySet::add(std::string_view key) {
  if (4 * size() >= 3 * slots_.size()) grow();
  const uint64_t hash = hash_bytes(key);
  uint64_t& slot = slots_[find(key, hash)];
  if (slot == 0) {
    text_ += key;
    bounds_.push_back(text_.size());
    slot = slot_for(hash, size() - 1);
  }
  return number_in(slot);
}

std::vector<int64_t> KeySet::match(const Index& index, std::span<const int64_t> samples) const {
  std::vector<int64_t> numbers;
  numbers.reserve(samples.size());
  for (const int64_t sample : samples) {
    const Record record = index.locate(sample).record;
    numbers.push_back(number_in(slots_[find(record.key, hash_bytes(record.key))]));
  }
  return numbers;
}

size_t KeySet::find(std::string_view wanted, uint64_t hash) const {
  const size_t mask = slots_.size() - 1;
  for (size_t place = hash & mask;; place = (place + 1) & mask) {
    const uint64_t slot = slots_[place];
    if (slot == 0 || ((slot ^ hash) <= kNumberMask && key(number_in(slot)) == wanted)) return place;
  }
}

void KeySet::grow() {
  slots_ = std::vector<uint64_t>(2 * slots_.size());
  for (size_t number = 0; number < size(); ++number) {
    const uint64_t hash = hash_bytes(key(number));
    slots_[find(key(number), hash)] = slot_for(hash, number);
  }
}

}  // namespace pyshard::index
