#include <unistd.h>

#include "base/hash.h"
#include "index/query.h"
#include "index/wire.h"
#include "support.h"

namespace pyshard::index {
namespace {

using namespace test;

struct Shards {
  Folder folder;
  std::vector<std::string> tars{
      folder.write("0.tar", tar_member("a.txt", "1") + tar_member("a.jpg", std::string(600, '2')) +
                                tar_member("b.png", "333") + kTarEnd),
      folder.write("1.tar", kTarEnd), folder.write("2.tar", tar_member("c.txt", "") + kTarEnd)};
};

// Each sample as "shard/key field@offset+size ...;".
std::string describe(const Index& index) {
  std::string text;
  for (int64_t sample = 0; sample < index.size(); ++sample) {
    const auto [shard, in_shard, record] = index.locate(sample);
    text += std::to_string(shard) + "/" + std::string(record.key);
    const auto extents = record.extents(index.summary(shard).stamp.size);
    for (size_t i = 0; i < extents.size(); ++i) {
      text += " " + record.layout->fields[i] + "@" + std::to_string(extents[i].offset) + "+" +
              std::to_string(extents[i].size);
    }
    text += ";";
  }
  return text;
}

const std::string kSamples = "0/a jpg@1536+600 txt@512+1;0/b png@3072+3;2/c txt@512+0;";

TEST_CASE_FIXTURE(Shards, "a stored segment gives back its samples") {
  const auto index =
      index_of(std::make_shared<Segment>(folder.write("segment", segment_of(tars)), false));
  CHECK(describe(*index) == kSamples);
  CHECK(field_counts(*index) ==
        std::map<std::string, uint64_t>{{"jpg", 1}, {"png", 1}, {"txt", 2}});
  CHECK(samples_lacking(*index, {{"jpg", "png"}}) == std::vector<int64_t>{2});
  CHECK(samples_lacking(*index, {{"jpg", "png"}, {"txt"}}) == std::vector<int64_t>{1, 2});
  CHECK_THROWS_AS(index->locate(3), std::out_of_range);
  CHECK_THROWS_AS(index->locate(-1), std::out_of_range);
}

TEST_CASE_FIXTURE(Shards, "damage to any byte of a segment is refused or repaired") {
  const std::string sound = segment_of(tars);
  int repaired = 0;
  for (size_t at = 0; at < sound.size(); ++at) {
    CAPTURE(at);
    CHECK_THROWS_AS(Segment(sound.substr(0, at)), DataError);
    std::string bytes = sound;
    bytes[at] ^= 0x10;
    const std::string path = folder.write("segment", bytes);
    try {
      CHECK(describe(*index_of(std::make_shared<Segment>(path, true))) == kSamples);
      ++repaired;
    } catch (const DataError&) {
      CHECK(repaired == 0);  // The tables come last.
    }
    CHECK(access(path.c_str(), F_OK) != 0);
  }
  CHECK(repaired > 0);
}

TEST_CASE_FIXTURE(Shards, "a damaged table is not rebuilt from a changed shard") {
  std::string bytes = segment_of(tars);
  bytes.back() ^= 1;
  folder.write("2.tar", tar_member("d.txt", "") + kTarEnd);
  CHECK_THROWS_AS(index_of(std::make_shared<Segment>(bytes))->locate(2), IoError);
}

TEST_CASE("a segment that Python wrote is read once its hash is right") {
  std::string bytes = seed("index/one");
  CHECK_THROWS_AS(Segment{bytes}, DataError);
  const uint64_t hash = hash_bytes(Cursor(std::string_view(bytes).substr(20)).string());
  std::memcpy(&bytes[12], &hash, sizeof hash);
  const Segment segment(bytes);
  auto [summary, table] = segment.entries().at(0);
  summary.table_hash = hash_bytes(table);
  const Record record = RecordTable(summary, table).record(0);
  CHECK(record.key == "key0");
  CHECK(record.extents(summary.stamp.size).at(1).offset == 1536);
}

}  // namespace
}  // namespace pyshard::index
