#include "order/mixture.h"

#include "base/hash.h"

namespace pyshard::order {
namespace {

// The sequence before it is shuffled, from some turn on.
class Interleaving {
 public:
  Interleaving(const std::vector<Source>& sources, __uint128_t first)
      : forks_(sources.size()), earlier_(sources.size()) {
    seek(sources, 0, sources.size(), first);
  }

  // By source, the turns before the first.
  const std::vector<__uint128_t>& earlier() const { return earlier_; }

  size_t next() {
    size_t begin = 0;
    for (size_t end = forks_.size(); end - begin > 1;) {
      const size_t middle = (begin + end) / 2;
      Fork& fork = forks_[middle];
      fork.remainder += fork.left;
      if (fork.remainder >= fork.total) {
        fork.remainder -= fork.total;
        end = middle;
      } else {
        begin = middle;
      }
    }
    return begin;
  }

 private:
  // Of n turns, the left half has had (n * left + total / 2) / total.
  struct Fork {
    uint64_t left = 0;
    uint64_t total = 0;
    uint64_t remainder = 0;
  };

  void seek(const std::vector<Source>& sources, size_t begin, size_t end, __uint128_t turns) {
    if (end - begin == 1) {
      earlier_[begin] = turns;
      return;
    }
    const size_t middle = (begin + end) / 2;
    Fork& fork = forks_[middle];
    for (size_t i = begin; i < end; ++i) {
      const auto weight = static_cast<uint64_t>(sources[i].weight);
      fork.total += weight;
      if (i < middle) fork.left += weight;
    }
    // Whole periods are counted apart, so that the product cannot overflow.
    const __uint128_t rest = turns % fork.total * fork.left + fork.total / 2;
    const __uint128_t left_turns = turns / fork.total * fork.left + rest / fork.total;
    fork.remainder = static_cast<uint64_t>(rest % fork.total);
    seek(sources, begin, middle, left_turns);
    seek(sources, middle, end, turns - left_turns);
  }

  std::vector<Fork> forks_;  // By the first source of their right half.
  std::vector<__uint128_t> earlier_;
};

// Gives the next turns to the places `place`, `place + stride` and so on.
void deal(Interleaving& from, Random& coins, size_t place, size_t stride, std::vector<Turn>& to) {
  if (place + stride >= to.size()) {
    to[place].source = from.next();
    return;
  }
  const size_t offset = (coins.bits() & 1) * stride;
  deal(from, coins, place + offset, 2 * stride, to);
  deal(from, coins, place + stride - offset, 2 * stride, to);
}

}  // namespace

std::vector<Turn> window_of_turns(const std::vector<Source>& sources, __uint128_t first,
                                  size_t count, uint64_t seed) {
  Interleaving interleaving(sources, first);
  Random coins(seed);
  std::vector<Turn> turns(count);
  if (count > 0) deal(interleaving, coins, 0, 1, turns);
  std::vector<__uint128_t> earlier = interleaving.earlier();
  for (Turn& turn : turns) turn.earlier = earlier[turn.source]++;
  return turns;
}

}  // namespace pyshard::order
