#include "engine/batch_job.h"

#include <unistd.h>

#include <cerrno>

#include "engine/scan_job.h"
#include "engine/thread_pool.h"
#include "image/codecs/registry.h"
#include "support.h"

namespace pyshard::engine {
namespace {

using namespace std::chrono_literals;
using namespace test;
using namespace image;

// Shards that each hold every seed image, then a broken image, then a sample without one.
struct Dataset {
  Dataset() {
    for (const std::string& name : seed_names("image")) images.push_back(seed(name));
    images.push_back(seed("image/baseline0.jpg").substr(0, 700));
    for (size_t shard = 0, sample = 0; shard < 4; ++shard) {
      std::string bytes;
      for (size_t i = 0; i <= images.size(); ++i, ++sample) {
        const std::string key = std::to_string(sample);
        if (i < images.size()) bytes += tar_member(key + ".img", images[i]);
        bytes += tar_member(key + ".txt", key);
      }
      tars.push_back(folder.write(std::to_string(shard), bytes + kTarEnd));
    }
  }

  std::shared_ptr<BatchJob> job(const std::shared_ptr<const index::Index>& index,
                                std::vector<uint8_t>& batch, int64_t first) const {
    std::vector<Request> requests;
    for (size_t i = 0; i < kRows; ++i) {
      requests.push_back({static_cast<int64_t>(first + 7 * i) % index->size(), i, kRows - 1 - i});
    }
    batch.assign(kRows * row_bytes, 0);
    const ReadSpec spec{index, {{{"jpg", "img"}, image_operation(pipeline)}, {{"txt"}, nullptr}}};
    return std::make_shared<BatchJob>(std::make_shared<ReadSpec>(spec), requests,
                                      std::vector<Slots>{{batch}, {}});
  }

  static constexpr size_t kRows = 24;
  Folder folder;
  std::vector<std::string> images;
  std::vector<std::string> tars;
  std::shared_ptr<const Pipeline> pipeline = std::make_shared<Pipeline>(
      DecodeOptions{},
      std::vector{steps::random_resized_crop({13, 17}, {0.1, 1}, {0.75, 1.33},
                                             {Interpolation::kBicubic, ResizeRule::kByShrinkage}),
                  steps::random_horizontal_flip(0.5)},
      std::vector<View>{{{}, {Dtype::kFloat16}}}, 0);
  size_t row_bytes = pipeline->slot_bytes(0);
};

TEST_CASE_FIXTURE(Dataset, "many threads fill batches with what each image gives alone") {
  std::vector<std::vector<uint8_t>> batches(16);
  ThreadPool pool(8);
  const auto scan = std::make_shared<ScanJob>(tars);
  pool.submit(scan);
  REQUIRE(scan->wait(60s));
  std::string segment = scan->segment();
  REQUIRE(segment == segment_of(tars));
  SUBCASE("from a sound index") {}
  SUBCASE("while they race to rebuild a table") { segment.back() ^= 1; }
  const auto index = index_of(std::make_shared<index::Segment>(segment));

  std::vector<std::shared_ptr<BatchJob>> jobs;
  for (auto& batch : batches) pool.submit(jobs.emplace_back(job(index, batch, jobs.size())));
  std::map<std::string, int> outcomes;
  for (size_t first = 0; first < jobs.size(); ++first) {
    REQUIRE(jobs[first]->wait(60s));
    std::vector<uint8_t> expected(kRows * row_bytes);
    for (size_t i = 0; i < kRows; ++i) {
      const size_t sample = (first + 7 * i) % index->size();
      const size_t image = sample % (images.size() + 1);
      const Cell& cell = jobs[first]->cells(0)[i];
      CHECK(std::get<Encoded>(jobs[first]->cells(1)[i].result).bytes == std::to_string(sample));
      if (image == images.size()) {
        CHECK(std::holds_alternative<Missing>(cell.result));
        ++outcomes["missing"];
      } else if (image == images.size() - 1) {
        CHECK(contains(std::get<Failure>(cell.result).cause, "ends before the image does"));
        ++outcomes["broken"];
      } else if (const auto decoder = open_image(images[image], pipeline->options())) {
        CHECK((std::get<Decoded>(cell.result).views.size() == 1 && cell.source == 1));
        pipeline->run(*decoder, i, std::array{&expected[(kRows - 1 - i) * row_bytes]});
        ++outcomes[images[image].substr(0, 2)];
      } else {
        CHECK(std::get<Encoded>(cell.result).bytes == images[image]);
        ++outcomes["for Pillow"];
      }
    }
    CHECK(batches[first] == expected);
  }
  CHECK(outcomes.size() == 6);  // With JPEG, PNG and WebP.
}

TEST_CASE_FIXTURE(Dataset, "a batch may be freed once its cancelled job has been waited for") {
  const auto index = index_of(tars);
  ThreadPool pool(4);
  for (int round = 0; round < 50; ++round) {
    std::vector<uint8_t> batch;
    const auto running = job(index, batch, round);
    pool.submit(running);
    running->wait(std::chrono::milliseconds(round % 3));
    running->cancel();
    REQUIRE(running->wait(60s));
  }
}

TEST_CASE_FIXTURE(Dataset, "a missing shard fails the job, with the first key that needed it") {
  const auto index = index_of(tars);
  REQUIRE(unlink(tars[1].c_str()) == 0);
  std::vector<uint8_t> batch;
  ThreadPool pool(4);
  const auto failing = job(index, batch, index->starts()[1] - 10);
  pool.submit(failing);
  REQUIRE(failing->wait(60s));
  try {
    failing->check();
    FAIL("nothing was thrown");
  } catch (const IoError& error) {
    CHECK(error.path == tars[1]);
    CHECK(error.key == std::to_string(index->starts()[1] + 4));
    CHECK(error.code == ENOENT);
  }
}

TEST_CASE_FIXTURE(Dataset, "a row outside the batch is refused") {
  const auto spec =
      std::make_shared<ReadSpec>(ReadSpec{index_of(tars), {{{"img"}, image_operation(pipeline)}}});
  std::vector<uint8_t> batch(2 * row_bytes - 1);
  CHECK_THROWS_AS(BatchJob(spec, {{0, 0, 1}}, {Slots{batch}}), std::invalid_argument);
}

}  // namespace
}  // namespace pyshard::engine
