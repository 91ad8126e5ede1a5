#include "engine/stretch.h"

#include "engine/batch_job.h"
#include "engine/thread_pool.h"
#include "support.h"

namespace pyshard::engine {
namespace {

using namespace std::chrono_literals;
using Numbers = std::vector<int64_t>;

constexpr uint64_t kSampleBytes = 512 + 1024 + 512 + 20480;

// Each sample has a small member that is wanted, and a larger one that is not.
struct Shard {
  test::Folder folder;
  std::string bytes;
  std::shared_ptr<Plan> plan = std::make_shared<Plan>();
  std::shared_ptr<BufferPool> pool = std::make_shared<BufferPool>(1);

  explicit Shard(bool remote) {
    for (int n = 0; n < 20; ++n) {
      bytes += test::tar_member(std::to_string(n) + ".bin", content(n));
      bytes += test::tar_member(std::to_string(n) + ".pad", std::string(20480, 'p'));
    }
    const std::string path = folder.write("a.tar", bytes + test::kTarEnd);
    const auto segment = std::make_shared<const index::Segment>(test::segment_of({path}));
    plan->index = std::make_shared<index::Index>(
        std::vector<index::ShardRef>{{segment, 0, "a.tar", remote ? "" : path}});
    plan->columns.push_back({{"bin"}, nullptr});
  }

  static std::string content(int64_t n) { return std::string(1000, static_cast<char>('a' + n)); }

  std::shared_ptr<Stretch> stretch(const Numbers& samples) const {
    return std::make_shared<Stretch>(plan->index, plan_reads(*plan, samples, samples), *pool);
  }

  std::shared_ptr<BatchJob> job(const Numbers& samples, Stretches stretches) const {
    std::vector<Request> requests;
    for (const int64_t sample : samples) requests.push_back({sample, 0, 0});
    return std::make_shared<BatchJob>(plan, requests, std::vector<Slots>(1), std::move(stretches));
  }
};

TEST_CASE("neighbours in the dataset share a read, and others do not") {
  const Shard shard(false);
  const Numbers samples{9, 3, 2, 4, 2, 7};
  const auto stretch = shard.stretch(samples);
  REQUIRE(stretch->pieces().size() == 3);
  CHECK(stretch->pieces()[0].range.begin == 2 * kSampleBytes);
  CHECK(stretch->pieces()[0].range.end == 4 * kSampleBytes + 1512);
  CHECK(stretch->order() == std::vector<size_t>{2, 0, 1});
  CHECK(!stretch->needs(0, 2 * kSampleBytes + 1512, 3 * kSampleBytes));
  CHECK(stretch->needs(0, 2 * kSampleBytes + 1511, 3 * kSampleBytes));
  CHECK(stretch->needs(0, 2 * kSampleBytes + 1512, 3 * kSampleBytes + 1));
  CHECK(plan_reads(*shard.plan, samples, Numbers{5, 2, 0, 3, 1, 4}).pieces.size() <= 2);
  CHECK(plan_reads(*shard.plan, samples, {}).pieces.size() == 5);
}

TEST_CASE("a batch waits for pieces that other threads read or fill") {
  for (const bool remote : {false, true}) {
    const Shard shard(remote);
    const Numbers samples{19, 0, 7, 8, 12, 1};
    const std::array stretches{shard.stretch({19, 0, 7}), shard.stretch({8, 12, 1})};
    const auto job = shard.job(samples, {stretches.begin(), stretches.end()});
    ThreadPool decoders(3);
    ThreadPool readers(2);
    decoders.submit(job);
    CHECK(!job->wait(5ms));
    for (const auto& stretch : stretches) {
      readers.submit(stretch);
      for (size_t i = 0; remote && i < stretch->pieces().size(); ++i) {
        const Range range = stretch->pieces()[i].range;
        stretch->fill(i, shard.bytes.substr(range.begin, range.end - range.begin));
      }
    }
    REQUIRE(job->wait(30s));
    for (size_t i = 0; i < samples.size(); ++i) {
      CHECK(job->cells(0)[i].bytes == Shard::content(samples[i]));
    }
  }
}

TEST_CASE(
    "a waiting batch ends with a failure, with wrong bytes, or with either one's cancelling") {
  for (int way = 0; way < 4; ++way) {
    const Shard shard(true);
    const auto stretch = shard.stretch({5});
    const auto job = shard.job({5}, {stretch});
    ThreadPool decoders(1);
    decoders.submit(job);
    CHECK(!job->wait(5ms));
    if (way == 0) stretch->fail(0, std::make_exception_ptr(IoError("", "no luck")));
    if (way == 1) stretch->fill(0, shard.bytes.substr(0, 1512));
    if (way == 2) stretch->cancel();
    if (way == 3) job->cancel();
    REQUIRE(job->wait(30s));
    if (way < 2) CHECK_THROWS_AS(job->check(), IoError);
    if (way >= 2) CHECK_THROWS_AS(job->check(), Cancelled);
  }
}

}  // namespace
}  // namespace pyshard::engine
