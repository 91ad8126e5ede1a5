// An entry is a checksum of what follows up to the rows, a `Description`, the geometry's moves, and
// then each row after a checksum of its own. So a crop only has to read and check its own rows.
#include "image/pixel_cache.h"

#include <cstring>
#include <string>
#include <type_traits>

#include "base/error.h"
#include "base/hash.h"

namespace pyshard::image {
namespace {

constexpr size_t kChecksum = sizeof(uint64_t);

struct Description {
  Size size;
  int channels;
  uint32_t moves;
  Size stored;
  Rect crop;
  int flipped;
};

static_assert(std::is_trivially_copyable_v<Move>);

uint64_t checksum(uint64_t key, int row, std::string_view bytes) {
  return combine(key, row, hash_bytes(bytes));
}

size_t row_bytes(Size size, int channels) { return size_t{1} * size.width * channels; }

size_t entry_bytes(Size size, int channels, size_t moves) {
  return kChecksum + sizeof(Description) + moves * sizeof(Move) +
         size.height * (kChecksum + row_bytes(size, channels));
}

// Writes the bytes after their checksum, and returns their end.
char* put(char* out, uint64_t key, int row, std::string_view bytes) {
  const uint64_t sum = checksum(key, row, bytes);
  std::memcpy(out, &sum, kChecksum);
  return std::ranges::copy(bytes, out + kChecksum).out;
}

class StoredRows final : public Decoder {
 public:
  StoredRows(const char* rows, const Description& description, uint64_t key)
      : rows_(rows), size_(description.size), channels_(description.channels), key_(key) {}

  Size size() const override { return size_; }

  Pixels decode(Rect region, int /*reduction*/, Buffer& buffer) override {
    const Pixels out = Pixels::allocate(buffer, region.size(), channels_);
    const size_t bytes = row_bytes(size_, channels_);
    for (int y = region.top; y < region.bottom(); ++y) {
      const char* row = rows_ + y * (kChecksum + bytes) + kChecksum;
      // The CPU does not prefetch across pages by itself.
      const char* ahead = rows_ + std::min(y + 2, region.bottom() - 1) * (kChecksum + bytes);
      for (size_t x = 0; x < bytes; x += 64) __builtin_prefetch(ahead + x);
      if (load<uint64_t>(row - kChecksum) != checksum(key_, y, {row, bytes})) {
        throw DataError("the cached pixels are damaged");
      }
      std::memcpy(out.row(y - region.top), row + ptrdiff_t{region.left} * channels_,
                  out.row_bytes());
    }
    return out;
  }

 private:
  const char* rows_;
  Size size_;
  int channels_;
  uint64_t key_;
};

}  // namespace

std::optional<PixelEntry::Stored> PixelEntry::find(int orientation) {
  const uint64_t key = combine(key_, orientation);
  const std::string_view entry = cache_.find(key);
  if (entry.size() < kChecksum + sizeof(Description)) return std::nullopt;
  const size_t moves = load<Description>(&entry[kChecksum]).moves;
  // The copy cannot change after it has been checked.
  const std::string head(entry.substr(kChecksum, sizeof(Description) + moves * sizeof(Move)));
  if (load<uint64_t>(entry.data()) != checksum(key, -1, head)) return std::nullopt;
  const auto description = load<Description>(head.data());
  if (entry.size() != entry_bytes(description.size, description.channels, moves)) {
    return std::nullopt;
  }

  Geometry geometry{description.stored, description.crop, description.flipped != 0, orientation};
  for (size_t i = 0; i < moves; ++i) {
    geometry.moves.push_back(load<Move>(&head[sizeof(Description) + i * sizeof(Move)]));
  }
  was_found_ = true;
  return Stored{std::make_unique<StoredRows>(&entry[kChecksum + head.size()], description, key),
                description.channels, std::move(geometry)};
}

bool PixelEntry::has_room(Size size, int channels) const {
  return cache_.has_room(entry_bytes(size, channels, steps_));
}

void PixelEntry::store(const Pixels& pixels, const Geometry& geometry) const {
  const uint64_t key = combine(key_, geometry.orientation);
  const auto& moves = geometry.moves;
  const Description description{
      pixels.size,     pixels.channels, static_cast<uint32_t>(moves.size()),
      geometry.stored, geometry.crop,   geometry.flipped ? 1 : 0};
  std::string head(reinterpret_cast<const char*>(&description), sizeof description);
  for (const Move& move : moves) head.append(reinterpret_cast<const char*>(&move), sizeof move);

  cache_.store(key, entry_bytes(pixels.size, pixels.channels, moves.size()), [&](char* out) {
    out = put(out, key, -1, head);
    for (int y = 0; y < pixels.size.height; ++y) {
      out = put(out, key, y, {reinterpret_cast<const char*>(pixels.row(y)), pixels.row_bytes()});
    }
  });
}

}  // namespace pyshard::image
