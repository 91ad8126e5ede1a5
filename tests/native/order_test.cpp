#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "base/hash.h"
#include "order/blocks.h"
#include "order/permutation.h"
#include "order/share.h"

namespace pyshard::order {
namespace {

TEST_CASE("a permutation is a bijection") {
  std::vector<uint64_t> sizes(300);
  std::iota(sizes.begin(), sizes.end(), 1);
  sizes.insert(sizes.end(), {1023, 1024, 1025, 65535, 65536, 65537});
  for (const uint64_t size : sizes) {
    const Permutation permutation(size, size);
    std::vector<bool> seen(size);
    for (uint64_t i = 0; i < size; ++i) seen.at(permutation(i)) = true;
    CAPTURE(size);
    REQUIRE(std::count(seen.begin(), seen.end(), false) == 0);
  }
}

TEST_CASE("over seeds, a position gets each sample equally often") {
  constexpr int kSize = 10;
  constexpr int kEach = 500;
  std::array<int, kSize> counts{};
  for (int seed = 0; seed < kSize * kEach; ++seed) ++counts.at(Permutation(kSize, seed)(3));
  double chi_square = 0;
  for (const int count : counts) chi_square += 1.0 * (count - kEach) * (count - kEach) / kEach;
  CHECK(chi_square < 27.9);  // p = 0.001
}

TEST_CASE("the ranks deal out, in turn, what one rank would take") {
  Random random(1);
  for (int round = 0; round < 500; ++round) {
    CAPTURE(round);
    const int size = 1 + random.below(40);
    const int epoch_size = 1 + random.below(60);
    Settings settings{size, epoch_size, true, random.bits(), false, 1, 0, 1};
    const auto alone = Share(settings, 3, 0).picks(0, epoch_size);

    const int consumed = random.below(epoch_size + 1);
    const int64_t ranks = settings.world_size = 1 + random.below(5);
    settings.batch_size = 1 + random.below(4);
    settings.drop_last = random.below(2) == 0;
    int64_t dealt = epoch_size - consumed;
    while (settings.drop_last && dealt % (ranks * settings.batch_size) != 0) --dealt;
    while (dealt % ranks != 0) ++dealt;

    for (; settings.rank < ranks; ++settings.rank) {
      const Share share(settings, 3, consumed);
      const auto picks = share.picks(0, 1000);
      REQUIRE(std::ssize(picks) == dealt / ranks);
      int64_t position = consumed + settings.rank;
      for (const Pick& pick : picks) {
        REQUIRE(pick.position == position);
        REQUIRE(pick.sample == alone[position % epoch_size].sample);
        REQUIRE(pick.valid == (position < epoch_size));
        if (pick.valid) REQUIRE(pick.draw_seed == alone[position].draw_seed);
        position += ranks;
      }
    }
  }
}

TEST_CASE("short epochs are stretches of one chain of permutations") {
  std::vector<int64_t> chain;
  for (int epoch = 0; epoch < 20; ++epoch) {
    for (const Pick& pick : Share({20, 3, true, 7, false, 1, 0, 1}, epoch, 0).picks(0, 3)) {
      chain.push_back(pick.sample);
    }
  }
  std::vector<int64_t> all(20);
  std::iota(all.begin(), all.end(), 0);
  REQUIRE(chain.size() == 60);
  for (const int start : {0, 20, 40}) {
    CHECK(std::is_permutation(all.begin(), all.end(), &chain[start]));
  }
  CHECK(!std::equal(&chain[0], &chain[20], &chain[20]));
}

TEST_CASE("blocks are a bijection, whatever their sizes") {
  const std::array<int64_t, 6> values{1, 2, 3, 7, int64_t{1} << 32, INT64_MAX};
  for (const uint64_t size : {1, 2, 6, 7, 41, 42, 43, 300}) {
    for (const int64_t run : values) {
      for (const int64_t window : values) {
        for (const int64_t lanes : values) {
          const BlockShuffle shuffle(size, {run, window, lanes});
          std::vector<bool> seen(size);
          for (uint64_t i = 0; i < size; ++i) seen.at(shuffle.sample_at(i, size)) = true;
          REQUIRE(std::count(seen.begin(), seen.end(), false) == 0);
        }
      }
    }
  }
}

TEST_CASE("empty blocks are refused") {
  CHECK_THROWS_AS(BlockShuffle(5, {1, 0, 1}), std::invalid_argument);
}

TEST_CASE("a rank outside the world is refused") {
  CHECK_THROWS_AS(Share({5, 5, true, 0, false, 1, 2, 2}, 0, 0), std::invalid_argument);
}

}  // namespace
}  // namespace pyshard::order
