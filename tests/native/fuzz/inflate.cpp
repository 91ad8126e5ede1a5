// Holds the inflater and the checksums to zlib's.
#include <zlib.h>

#include <algorithm>
#include <vector>

#include "base/bytes.h"
#include "base/hash.h"
#include "fuzz/harnesses.h"
#include "image/codecs/png_checksums.h"
#include "image/codecs/png_inflate.h"

namespace pyshard::fuzz {
namespace {

constexpr size_t kMostBytes = 1 << 18;

struct Inflated {
  std::vector<uint8_t> bytes;
  int status;
};

Inflated with_zlib(std::span<const uint8_t> input, size_t room) {
  std::vector<uint8_t> bytes(room + 1);
  z_stream stream{};
  inflateInit(&stream);
  stream.next_in = const_cast<uint8_t*>(input.data());
  stream.avail_in = input.size();
  stream.next_out = bytes.data();
  stream.avail_out = room;
  const int status = inflate(&stream, Z_NO_FLUSH);
  bytes.resize(stream.total_out);
  inflateEnd(&stream);
  return {std::move(bytes), status};
}

}  // namespace

void check_inflate(std::string_view input) {
  Random random(hash_bytes(input));
  std::vector<uint8_t> padded(input.size() + image::kInflateSlack, random.below(256));
  std::copy(input.begin(), input.end(), padded.begin());
  const std::span<const uint8_t> stream(padded.data(), input.size());
  expect(image::crc32_of(stream) == crc32(0, stream.data(), stream.size()), "the CRC is zlib's");
  expect(image::adler32_of(stream) == adler32(1, stream.data(), stream.size()), "so is Adler-32");

  const Inflated whole = with_zlib(stream, kMostBytes);
  const size_t total = whole.bytes.size();
  const bool valid = whole.status == Z_STREAM_END;
  const size_t some = random.below(static_cast<int>(total) + 1);
  for (const size_t size : {total, total + 1, total - std::min<size_t>(total, 1), some}) {
    if (size >= kMostBytes) continue;
    std::vector<uint8_t> memory(size + image::kInflateSlack);
    const std::span out(memory.data(), size);
    const bool all = image::inflate_all(stream, out);
    expect(all == (valid && size == total), "a whole stream is accepted if zlib accepts it");
    expect(!all || std::ranges::equal(out, whole.bytes), "a whole stream gives zlib's bytes");

    std::ranges::fill(memory, 0);
    if (image::inflate_start(stream, out)) {
      const Inflated start = with_zlib(stream, size);
      expect(start.status == Z_OK, "zlib accepts a start that is accepted");
      expect(std::ranges::equal(out, start.bytes), "a start gives zlib's bytes");
    } else {
      expect(!valid || size >= total, "the start of a valid stream is accepted");
    }
  }
}

}  // namespace pyshard::fuzz
