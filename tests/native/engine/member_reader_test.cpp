#include "engine/member_reader.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "support.h"

namespace pyshard::engine {
namespace {

using namespace test;

struct Shard {
  std::vector<std::string> read(const std::vector<size_t>& fields) const {
    const auto all = index->locate(0).record.extents(bytes.size());
    std::vector<tar::Extent> extents;
    for (const size_t field : fields) extents.push_back(all.at(field));
    Buffer buffer;
    const auto members = read_members(*index, 0, extents, buffer);
    return {members.begin(), members.end()};
  }

  // Sets the time too, since two writes may fall within one tick of the file system's clock.
  void rewrite(const std::string& content, int seconds_later) const {
    folder.write("a.tar", content);
    const int64_t modified = index->summary(0).stamp.modified;
    const timespec time{modified / 1'000'000'000 + seconds_later, modified % 1'000'000'000};
    const std::array times{time, time};
    REQUIRE(utimensat(AT_FDCWD, path.c_str(), times.data(), 0) == 0);
  }

  Folder folder;
  std::string large = std::string(40000, 'b');
  std::string bytes = tar_member("k.a", "first") + tar_member("k.b", large) +
                      tar_member("k.c", "") + tar_member("k.d", "last") + kTarEnd;
  std::string path = folder.write("a.tar", bytes);
  std::shared_ptr<const index::Index> index = index_of(std::vector{path});
};

TEST_CASE_FIXTURE(Shard, "members come in the order asked for: near, far or repeated") {
  CHECK(read({3, 0, 2, 0}) == std::vector<std::string>{"last", "first", "", "first"});
  CHECK(read({1, 3, 0}) == std::vector<std::string>{large, "last", "first"});
  CHECK(read({}).empty());
}

TEST_CASE_FIXTURE(Shard, "an open shard that changes is an error, never other bytes") {
  rewrite(bytes, 0);
  REQUIRE(read({3}).at(0) == "last");
  SUBCASE("shrunk") { rewrite(bytes.substr(0, 2048), 0); }
  SUBCASE("grown") { rewrite(bytes + kTarEnd, 0); }
  SUBCASE("written later") { rewrite(bytes, 1); }
  SUBCASE("other members, with the same size and time") {
    rewrite(bytes.replace(bytes.size() - 2048, 1024, tar_member("j.d", "else")), 0);
  }
  CHECK_THROWS_AS(read({3}), IoError);
}

}  // namespace
}  // namespace pyshard::engine
