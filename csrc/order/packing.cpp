#include "order/packing.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "order/permutation.h"

namespace pyshard::order {
namespace {

constexpr size_t kWindow = 1024;
constexpr double kPacksOfNeighbours = 4;  // The size of a window without a seed.

struct Item {
  int64_t sample;
  int64_t length;
  size_t pack = 0;
};

// Assigns each item to a pack. Returns each pack's free room and number, by ascending room.
std::vector<std::pair<int64_t, size_t>> best_fit(std::vector<Item>& items, int64_t budget) {
  std::vector<std::pair<int64_t, size_t>> longest_first;
  longest_first.reserve(items.size());
  for (size_t i = 0; i < items.size(); ++i) longest_first.emplace_back(-items[i].length, i);
  std::ranges::sort(longest_first);

  std::vector<std::pair<int64_t, size_t>> rooms;
  for (const auto& [negated, i] : longest_first) {
    auto found = std::ranges::lower_bound(rooms, std::pair(-negated, size_t{0}));
    if (found == rooms.end()) found = rooms.insert(found, {budget, rooms.size()});
    found->first += negated;
    items[i].pack = found->second;
    std::rotate(std::lower_bound(rooms.begin(), found, *found), found, found + 1);
  }
  return rooms;
}

}  // namespace

Packs pack(std::span<const int64_t> lengths, int64_t budget, std::optional<uint64_t> seed) {
  if (std::ranges::any_of(lengths, [&](int64_t n) { return n < 0 || n > budget; })) {
    throw std::invalid_argument("a length is outside the budget");
  }
  Packs packs;
  if (lengths.empty()) return packs;
  packs.members.reserve(lengths.size());
  const Permutation shuffled(lengths.size(), seed.value_or(0));
  std::vector<Item> items;
  for (size_t next = 0; next < lengths.size();) {
    // A window adds at least as many samples as were carried over, so that the time stays linear.
    const size_t end = next + std::max(seed ? kWindow : 1, items.size());
    double room = seed ? 0 : kPacksOfNeighbours * static_cast<double>(budget);
    for (; next < lengths.size() && (next < end || room > 0); ++next) {
      const size_t sample = seed ? shuffled(next) : next;
      items.push_back({static_cast<int64_t>(sample), lengths[sample]});
      room -= static_cast<double>(lengths[sample]);
    }
    const auto rooms = best_fit(items, budget);
    // The samples of the emptiest pack get another chance in the next window.
    const size_t carried = next < lengths.size() ? rooms.back().second : rooms.size();
    // Packs keep the order of their first samples, and so show no trend in their lengths.
    std::vector<std::vector<int64_t>> members(rooms.size());
    for (const Item& item : items) members[item.pack].push_back(item.sample);
    for (const Item& item : items) {
      const std::vector<int64_t>& own = members[item.pack];
      if (item.pack == carried || own.front() != item.sample) continue;
      packs.members.insert(packs.members.end(), own.begin(), own.end());
      packs.sizes.push_back(std::ssize(own));
    }
    std::erase_if(items, [&](const Item& item) { return item.pack != carried; });
  }
  return packs;
}

}  // namespace pyshard::order
