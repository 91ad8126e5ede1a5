// A short, repeatable run of each fuzz harness: on its seeds, and on damaged copies of them.
#include "base/hash.h"
#include "fuzz/harnesses.h"
#include "support.h"

namespace pyshard::fuzz {
namespace {

void try_seeds(const std::string& harness, void (*check)(std::string_view)) {
  Random random(1);
  for (const std::string& name : test::seed_names(harness)) {
    const std::string seed = test::seed(name);
    for (int round = 0; round < 100; ++round) {
      INFO(name, " in round ", round);
      std::vector<char> input(seed.begin(), seed.end());
      for (int i = 0; i < round % 4; ++i) input[random.below(seed.size())] = random.below(256);
      if (round % 10 == 9) input = {input.begin(), input.begin() + random.below(seed.size())};
      CHECK_NOTHROW(check({input.data(), input.size()}));
    }
  }
}

TEST_CASE("the tar harness passes") { try_seeds("tar", check_tar); }
TEST_CASE("the index harness passes") { try_seeds("index", check_index); }
TEST_CASE("the image harness passes") { try_seeds("image", check_image); }
TEST_CASE("the JPEG harness passes") { try_seeds("jpeg", check_jpeg); }
TEST_CASE("the inflate harness passes") { try_seeds("inflate", check_inflate); }
TEST_CASE("the seek file harness passes") { try_seeds("seek", check_seek); }
TEST_CASE("the EXIF harness passes") { try_seeds("exif", check_exif); }
TEST_CASE("the header harness passes") { try_seeds("header", check_header); }

}  // namespace
}  // namespace pyshard::fuzz
