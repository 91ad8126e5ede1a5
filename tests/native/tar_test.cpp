#include "support.h"

namespace pyshard::tar {
namespace {

using namespace test;

// Each sample as "key:field=data,field=data ", and "!" after them if the shard is damaged.
std::string describe(const std::string& bytes) {
  const Folder folder;
  ScanControl control;
  const Shard shard = group_samples(list_members(io::File(folder.write("a.tar", bytes)), control));
  std::string text;
  for (const Sample& sample : shard.samples) {
    text += sample.key + ":";
    for (const auto& [name, extent] : shard.fields_of(sample)) {
      text += name + "=" + bytes.substr(extent.offset, extent.size) + ",";
    }
    text.back() = ' ';
  }
  return shard.damage.empty() ? text : text + "!";
}

TEST_CASE("tars that Python wrote give their samples") {
  const std::string plain = "a:jpg=data,txt=data b:jpg=data,txt=data ";
  CHECK(describe(seed("tar/plain")) == plain);
  CHECK(describe(seed("tar/joined")) == plain + "c:txt= ");
  std::string deep;
  for (int i = 0; i < 20; ++i) deep += "folder/";
  for (const std::string form : {"0", "1", "2"}) {
    CHECK(describe(seed("tar/long" + form)) == deep + "a:txt=data ");
  }
  for (const std::string form : {"1", "2"}) {
    CHECK(describe(seed("tar/links2" + form)) == deep + "a:txt=data b:txt=data d/c:txt=data ");
  }
  CHECK(describe(seed("tar/gnu_sparse")) == "b:jpg=data,txt=data !");
  CHECK(describe(seed("tar/huge")) == "!");
}

TEST_CASE("members with one key are one sample, adjacent or not") {
  CHECK(describe(tar_member("b.y", "1") + tar_member("a.x.z", "2") + tar_member("b.x", "3") +
                 kTarEnd) == "b:x=3,y=1 a:x.z=2 ");
}

TEST_CASE("a tar that is cut keeps only whole samples") {
  CHECK(describe(seed("tar/cut")) == "a:jpg=data,txt=data !");
  CHECK(describe(seed("tar/plain").substr(0, 6 * 512 + 100)) == "a:jpg=data,txt=data !");
}

TEST_CASE("a header with any byte changed is damage") {
  for (size_t at = 0; at < 512; at += 7) {
    std::string bytes = seed("tar/plain");
    bytes[6 * 512 + at] ^= 1;
    CAPTURE(at);
    if (at < 148 || at >= 156) CHECK(describe(bytes) == "a:jpg=data,txt=data !");
  }
}

}  // namespace
}  // namespace pyshard::tar
