#include "image/jpeg/seek_table.h"

#include <cstring>

#include "base/hash.h"

namespace pyshard::image::jpeg {
namespace {

constexpr size_t kHashBytes = sizeof(uint64_t);
constexpr size_t kHeaderBytes = kHashBytes + sizeof(uint16_t);
constexpr size_t kPointBytes = sizeof(uint64_t);
constexpr int kPositionBits = 28;
constexpr int kPredictorBits = 12;
constexpr int kPredictorBias = 1 << (kPredictorBits - 1);

constexpr int64_t kBytesToFileIt = 16;  // What the index adds to each table, at most.
constexpr int64_t kMostPerRow = 16;     // More would save under 3% of a row.

uint64_t hash_of(std::string_view table, std::string_view jpeg) {
  return combine(hash_bytes(jpeg), hash_bytes(table.substr(kHashBytes)));
}

}  // namespace

std::optional<SeekTable> SeekTable::open(std::string_view table, std::string_view jpeg,
                                         const Frame& frame) {
  if (table.size() < kHeaderBytes || load<uint64_t>(table.data()) != hash_of(table, jpeg)) {
    return std::nullopt;
  }
  const int spacing = load<uint16_t>(&table[kHashBytes]);
  if (spacing == 0) return std::nullopt;
  const int per_row = divide_up(frame.mcus.width, spacing);
  if (table.size() != kHeaderBytes + kPointBytes * per_row * frame.mcus.height) return std::nullopt;
  return SeekTable(&table[kHeaderBytes], spacing, per_row);
}

Point SeekTable::at(int row, int column) const {
  auto packed = load<uint64_t>(points_ + kPointBytes * (row * per_row_ + column / spacing_));
  Point point{row, column, static_cast<uint32_t>(packed % (1 << kPositionBits)), {}};
  packed >>= kPositionBits;
  for (int16_t& predictor : point.predictors) {
    predictor = static_cast<int16_t>(packed % (1 << kPredictorBits) - kPredictorBias);
    packed >>= kPredictorBits;
  }
  return point;
}

Points SeekTable::plan(std::string_view jpeg, const Frame& frame) {
  const int64_t room =
      std::ssize(jpeg) * kPercentOfJpeg / 100 - kBytesToFileIt - int64_t{kHeaderBytes};
  const int64_t per_row = std::min(room / int64_t{kPointBytes} / frame.mcus.height, kMostPerRow);
  if (per_row < 1 || frame.progressive) return {};
  const int spacing = divide_up(frame.mcus.width, static_cast<int>(per_row));
  Points points;
  for (int row = 0; row < frame.mcus.height; ++row) {
    for (int column = 0; column < frame.mcus.width; column += spacing) {
      points.push_back({row, column, 0, {}});
    }
  }
  return points;
}

std::string SeekTable::encode(const Points& points, std::string_view jpeg, const Frame& frame) {
  const bool several = std::ssize(points) > frame.mcus.height;
  const auto spacing = static_cast<uint16_t>(several ? points[1].column : frame.mcus.width);
  std::string table(kHeaderBytes + kPointBytes * points.size(), '\0');
  std::memcpy(&table[kHashBytes], &spacing, sizeof spacing);
  char* out = &table[kHeaderBytes];
  for (const Point& point : points) {
    uint64_t packed = point.position;
    if (packed >> kPositionBits != 0) return {};
    for (int c = 0; c < kMostComponents; ++c) {
      const auto biased = static_cast<uint64_t>(int64_t{point.predictors[c]} + kPredictorBias);
      if (biased >> kPredictorBits != 0) return {};
      packed |= biased << (kPositionBits + c * kPredictorBits);
    }
    std::memcpy(out, &packed, kPointBytes);
    out += kPointBytes;
  }
  const uint64_t hash = hash_of(table, jpeg);
  std::memcpy(table.data(), &hash, kHashBytes);
  return table;
}

}  // namespace pyshard::image::jpeg
