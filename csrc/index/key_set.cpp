#include "index/key_set.h"

#include <algorithm>
#include <bit>

#include "base/hash.h"

namespace pyshard::index {
namespace {

constexpr uint64_t kNumberMask = (uint64_t{1} << 40) - 1;

uint64_t slot_for(uint64_t hash, size_t number) { return (hash & ~kNumberMask) | (number + 1); }
int64_t number_in(uint64_t slot) { return static_cast<int64_t>(slot & kNumberMask) - 1; }

std::string_view without_leading_zeros(std::string_view key) {
  if (key.empty() || !std::ranges::all_of(key, [](char c) { return c >= '0' && c <= '9'; })) {
    return key;
  }
  return key.substr(std::min(key.find_first_not_of('0'), key.size() - 1));
}

}  // namespace

std::string_view KeySet::key(size_t number) const {
  const size_t begin = bounds_.at(number);
  return std::string_view(text_).substr(begin, bounds_.at(number + 1) - begin);
}

template <typename Use>
std::vector<int64_t> KeySet::with_slots(Keys keys, Use use) const {
  constexpr size_t kAhead = 6;
  const size_t mask = slots_.size() - 1;
  std::vector<std::pair<std::string_view, uint64_t>> hashed;
  hashed.reserve(keys.size());
  for (std::string_view key : keys) {
    if (by_number_) key = without_leading_zeros(key);
    hashed.emplace_back(key, hash_bytes(key));
  }
  const auto likely = [&](size_t i) {  // The number of the first key with a like hash, or -1.
    const uint64_t hash = hashed[i].second;
    size_t place = hash & mask;
    while (slots_[place] != 0 && (slots_[place] ^ hash) > kNumberMask) place = (place + 1) & mask;
    return number_in(slots_[place]);
  };
  std::vector<int64_t> numbers(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    if (i + 3 * kAhead < keys.size()) {
      __builtin_prefetch(&slots_[hashed[i + 3 * kAhead].second & mask]);
      if (const int64_t n = likely(i + 2 * kAhead); n >= 0) __builtin_prefetch(&bounds_[n]);
      if (const int64_t n = likely(i + kAhead); n >= 0) __builtin_prefetch(&text_[bounds_[n]]);
    }
    const auto [wanted, hash] = hashed[i];
    size_t place = hash & mask;
    while (slots_[place] != 0 &&
           ((slots_[place] ^ hash) > kNumberMask || key(number_in(slots_[place])) != wanted)) {
      place = (place + 1) & mask;
    }
    use(wanted, hash, place);
    numbers[i] = number_in(slots_[place]);
  }
  return numbers;
}

std::vector<int64_t> KeySet::add(Keys keys) {
  make_room(size() + keys.size());
  return with_slots(keys, [&](std::string_view key, uint64_t hash, size_t place) {
    if (slots_[place] != 0) return;
    text_ += key;
    bounds_.push_back(text_.size());
    slots_[place] = slot_for(hash, size() - 1);
  });
}

std::vector<int64_t> KeySet::find(Keys keys) const {
  return with_slots(keys, [](std::string_view, uint64_t, size_t) {});
}

void KeySet::make_room(size_t keys) {
  constexpr size_t kLot = 4096;
  if (4 * keys < 3 * slots_.size()) return;
  slots_ = std::vector<uint64_t>(std::bit_ceil(keys + keys / 3 + 2));
  bounds_.reserve(keys + 1);
  for (size_t number = 0; number < size();) {
    std::vector<std::string_view> lot;
    for (size_t n = number; n < std::min(number + kLot, size()); ++n) lot.push_back(key(n));
    with_slots(lot, [&](std::string_view, uint64_t hash, size_t place) {
      slots_[place] = slot_for(hash, number++);
    });
  }
}

}  // namespace pyshard::index
