// The inflater on streams that zlib writes. The harness compares it with zlib's own inflater.
#include <zlib.h>

#include <bit>

#include "base/hash.h"
#include "fuzz/harnesses.h"
#include "support.h"

namespace pyshard::fuzz {
namespace {

// Literals of which some are rare enough for the longest codes, and matches of every kind.
std::vector<uint8_t> draw_bytes(size_t size, Random& random) {
  const int spread = 1 << random.below(6);
  const int literals_per_match = 1 << random.below(9);
  std::vector<uint8_t> bytes;
  while (bytes.size() < size) {
    bytes.push_back(std::countr_zero(random.bits()) * spread + random.below(spread));
    if (random.below(literals_per_match) != 0) continue;
    const size_t distance = 1 + random.below(1 << random.below(16)) % bytes.size();
    for (int i = random.below(1 << random.below(10)); i > 0; --i) {
      bytes.push_back(bytes[bytes.size() - distance]);
    }
  }
  bytes.resize(size);
  return bytes;
}

// In several parts, with settings drawn for each.
std::string compress(std::vector<uint8_t> bytes, Random& random) {
  std::string out(2 * bytes.size() + 1000, '\0');
  z_stream stream{};
  deflateInit2(&stream, 6, Z_DEFLATED, 9 + random.below(7), 1 + random.below(9), 0);
  stream.next_in = bytes.data();
  stream.next_out = reinterpret_cast<uint8_t*>(out.data());
  stream.avail_out = out.size();
  for (int parts = 1 + random.below(4); parts > 0; --parts) {
    deflateParams(&stream, random.below(10), random.below(Z_FIXED + 1));
    stream.avail_in = (bytes.size() - stream.total_in) / parts;
    deflate(&stream, parts == 1 ? Z_FINISH : Z_PARTIAL_FLUSH + random.below(3));
  }
  out.resize(stream.total_out);
  deflateEnd(&stream);
  return out;
}

TEST_CASE("inflate: streams of every level, strategy and size, whole and damaged") {
  Random random(1);
  for (int round = 0; round < 300; ++round) {
    CAPTURE(round);
    std::string stream = compress(draw_bytes(random.below(2 << round % 17), random), random);
    CHECK_NOTHROW(check_inflate(stream));
    CHECK_NOTHROW(check_inflate(stream.substr(0, random.below(stream.size()))));
    stream[random.below(stream.size())] ^= 1 << random.below(8);
    CHECK_NOTHROW(check_inflate(stream));
  }
}

TEST_CASE("inflate: the checksums of every length, and of the largest sums") {
  Random random(2);
  std::string bytes;
  while (bytes.size() < 10000) {
    CAPTURE(bytes.size());
    CHECK_NOTHROW(check_inflate(bytes));
    for (int i = bytes.size() < 800 ? 1 : 37; i > 0; --i) bytes.push_back(random.below(256));
  }
  CHECK_NOTHROW(check_inflate(std::string(100000, '\xff')));
}

}  // namespace
}  // namespace pyshard::fuzz
