#include "image/codecs/png_chunks.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "image/codecs/png_checksums.h"

namespace pyshard::image {
namespace {

struct Chunk {
  std::string_view type;
  std::span<const uint8_t> body;

  bool has_right_crc() const {
    const uint32_t stored = __builtin_bswap32(load<uint32_t>(body.data() + body.size()));
    return crc32_of({unsigned_data(type), type.size() + body.size()}) == stored;
  }
};

// Nothing if the next chunk is not complete.
std::optional<Chunk> take_chunk(std::string_view& chunks) {
  constexpr size_t kFraming = 12;  // The length, the type and the CRC.
  if (chunks.size() < kFraming) return std::nullopt;
  const size_t length = __builtin_bswap32(load<uint32_t>(chunks.data()));
  if (length > chunks.size() - kFraming || length > INT32_MAX) return std::nullopt;
  const Chunk chunk{chunks.substr(4, 4), {unsigned_data(chunks) + 8, length}};
  chunks.remove_prefix(kFraming + length);
  return chunk;
}

}  // namespace

bool png_chunks_are_intact(std::string_view chunks) {
  auto chunk = take_chunk(chunks);
  for (; chunk && chunk->type == "IDAT"; chunk = take_chunk(chunks)) {
    if (!chunk->has_right_crc()) return false;
  }
  for (; chunk && chunk->type != "IEND"; chunk = take_chunk(chunks)) {
    if (chunk->type == "IDAT" || !chunk->has_right_crc()) return false;
  }
  return chunk.has_value();
}

void check_png_crcs(std::string_view file) {
  constexpr size_t kSignature = 8;
  std::string_view chunks = file.substr(kSignature);
  for (bool has_data = false;
       !has_data || chunks.substr(std::min<size_t>(chunks.size(), 4), 4) == "IDAT";) {
    const auto chunk = take_chunk(chunks);
    if (!chunk) throw DataError("bad PNG: its data ends before the image does");
    has_data = chunk->type == "IDAT";
    const bool is_critical = has_data || chunk->type == "IHDR";
    if (is_critical && !chunk->has_right_crc()) {
      throw DataError("bad PNG: " + std::string(chunk->type) + ": CRC error");
    }
  }
}

std::span<const uint8_t> join_png_data(std::string_view chunks, size_t padding, Buffer& buffer) {
  uint8_t* const first = buffer.reserve(chunks.size() + padding);
  uint8_t* out = first;
  for (auto chunk = take_chunk(chunks); chunk && chunk->type == "IDAT";
       chunk = take_chunk(chunks)) {
    out = std::copy(chunk->body.begin(), chunk->body.end(), out);
  }
  std::fill_n(out, padding, 0);
  return {first, out};
}

}  // namespace pyshard::image
