#include <sys/resource.h>

#include <thread>

#include "support.h"

namespace pyshard::io {
namespace {

// Leaves room for 16 open files.
struct FewDescriptors {
  FewDescriptors() {
    REQUIRE(getrlimit(RLIMIT_NOFILE, &before) == 0);
    const rlimit lowered{64, before.rlim_max};
    REQUIRE(setrlimit(RLIMIT_NOFILE, &lowered) == 0);
  }
  ~FewDescriptors() { setrlimit(RLIMIT_NOFILE, &before); }

  rlimit before{};
  test::Folder folder;
  std::string path = folder.write("file", "x");
};

TEST_CASE_FIXTURE(FewDescriptors, "the file that was used longest ago is closed first") {
  const OpenFiles files;
  std::vector<std::weak_ptr<const File>> opened;
  for (size_t i = 0; i < 16; ++i) opened.push_back(files.get(i, path));
  CHECK(files.get(0, path) == opened[0].lock());
  const OpenFiles others;
  const std::weak_ptr<const File> other = others.get(0, path);
  for (size_t i = 0; i < 16; ++i) CHECK(opened[i].expired() == (i == 1));
  files.close();
  for (const auto& file : opened) CHECK(file.expired());
  CHECK(!other.expired());
}

TEST_CASE_FIXTURE(FewDescriptors, "a file stays open for its holder while threads evict it") {
  const OpenFiles files;
  std::atomic<int> read = 0;
  std::vector<std::thread> threads;
  for (size_t step = 1; step <= 4; ++step) {
    threads.emplace_back([&, step] {
      for (size_t i = 0; i < 500; ++i) {
        const auto file = files.get(i * step % 101, path);
        if (i % 50 == 0) files.close();
        char byte = 0;
        file->read(0, {&byte, 1});
        read += byte == 'x';
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(read == 2000);
}

TEST_CASE("what is not a readable file is an IoError") {
  const test::Folder folder;
  CHECK_THROWS_AS(File(folder.path("absent")), IoError);
  CHECK_THROWS_WITH_AS(File(folder.path(".")), "not a regular file", IoError);
  std::array<char, 2> out{};
  CHECK_THROWS_AS(File(folder.write("short", "x")).read(0, out), IoError);
}

}  // namespace
}  // namespace pyshard::io
