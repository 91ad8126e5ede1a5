#include "engine/fetch.h"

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
  std::shared_ptr<ReadSpec> spec = std::make_shared<ReadSpec>();
  std::shared_ptr<BufferPool> pool = std::make_shared<BufferPool>(1);

  explicit Shard(bool remote) {
    for (int n = 0; n < 20; ++n) {
      bytes += test::tar_member(std::to_string(n) + ".bin", content(n));
      bytes += test::tar_member(std::to_string(n) + ".pad", std::string(20480, 'p'));
    }
    const std::string path = folder.write("a.tar", bytes + test::kTarEnd);
    const auto segment = std::make_shared<const index::Segment>(test::segment_of({path}));
    spec->index = std::make_shared<index::Index>(
        std::vector<index::ShardRef>{{segment, 0, "a.tar", remote ? "" : path}});
    spec->fields.push_back({{"bin"}, nullptr});
  }

  static std::string content(int64_t n) { return std::string(1000, static_cast<char>('a' + n)); }

  std::shared_ptr<Fetch> fetch(const Numbers& samples) const {
    return std::make_shared<Fetch>(spec->index, plan_reads(*spec, samples, samples), *pool);
  }

  std::shared_ptr<BatchJob> job(const Numbers& samples, Fetches fetches) const {
    std::vector<Request> requests;
    for (const int64_t sample : samples) requests.push_back({sample, 0, 0});
    return std::make_shared<BatchJob>(spec, requests, std::vector<Slots>(1), std::move(fetches));
  }
};

TEST_CASE("neighbours in the dataset share a read, and others do not") {
  const Shard shard(false);
  const Numbers samples{9, 3, 2, 4, 2, 7};
  const auto fetch = shard.fetch(samples);
  REQUIRE(fetch->pieces().size() == 3);
  CHECK(fetch->pieces()[0].range.begin == 2 * kSampleBytes);
  CHECK(fetch->pieces()[0].range.end == 4 * kSampleBytes + 1512);
  CHECK(fetch->order() == std::vector<size_t>{2, 0, 1});
  CHECK(!fetch->needs(0, 2 * kSampleBytes + 1512, 3 * kSampleBytes));
  CHECK(fetch->needs(0, 2 * kSampleBytes + 1511, 3 * kSampleBytes));
  CHECK(fetch->needs(0, 2 * kSampleBytes + 1512, 3 * kSampleBytes + 1));
  CHECK(plan_reads(*shard.spec, samples, Numbers{5, 2, 0, 3, 1, 4}).pieces.size() <= 2);
  CHECK(plan_reads(*shard.spec, samples, {}).pieces.size() == 5);
}

TEST_CASE("a batch waits for pieces that other threads read or fill") {
  for (const bool remote : {false, true}) {
    const Shard shard(remote);
    const Numbers samples{19, 0, 7, 8, 12, 1};
    const std::array fetches{shard.fetch({19, 0, 7}), shard.fetch({8, 12, 1})};
    const auto job = shard.job(samples, {fetches.begin(), fetches.end()});
    ThreadPool decoders(3);
    ThreadPool readers(2);
    decoders.submit(job);
    CHECK(!job->wait(5ms));
    for (const auto& fetch : fetches) {
      readers.submit(fetch);
      for (size_t i = 0; remote && i < fetch->pieces().size(); ++i) {
        const Range range = fetch->pieces()[i].range;
        fetch->fill(i, shard.bytes.substr(range.begin, range.end - range.begin));
      }
    }
    REQUIRE(job->wait(30s));
    for (size_t i = 0; i < samples.size(); ++i) {
      CHECK(std::get<Encoded>(job->cells(0)[i].result).bytes == Shard::content(samples[i]));
    }
  }
}

TEST_CASE(
    "a waiting batch ends with a failure, with wrong bytes, or with either one's cancelling") {
  for (int way = 0; way < 4; ++way) {
    const Shard shard(true);
    const auto fetch = shard.fetch({5});
    const auto job = shard.job({5}, {fetch});
    ThreadPool decoders(1);
    decoders.submit(job);
    CHECK(!job->wait(5ms));
    if (way == 0) fetch->fail(0, std::make_exception_ptr(IoError("", "no luck")));
    if (way == 1) fetch->fill(0, shard.bytes.substr(0, 1512));
    if (way == 2) fetch->cancel();
    if (way == 3) job->cancel();
    REQUIRE(job->wait(30s));
    if (way < 2) CHECK_THROWS_AS(job->check(), IoError);
    if (way >= 2) CHECK_THROWS_AS(job->check(), Cancelled);
  }
}

}  // namespace
}  // namespace pyshard::engine
