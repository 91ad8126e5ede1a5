// "Decode these samples into this batch."
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/fetch.h"
#include "engine/job.h"
#include "engine/read_spec.h"

namespace pyshard::engine {

struct Request {
  int64_t sample;  // If it is negative, all members are missing.
  uint64_t seed;
  size_t row;  // In the batch's slots.
};

// One field's memory: none, or for each view of its images, room for every requested row.
using Slots = std::vector<std::span<uint8_t>>;

// One field of one sample.
struct Cell {
  size_t source = 0;
  Result result;
  std::vector<Cell> further;  // For a field that reads all its sources.
};

// Summed over a job's threads.
struct Timings {
  double seconds;
  double reading_seconds;  // With waiting for what is read ahead.
  int64_t slow_reads;      // The samples that took longer to read than from the page cache.
  int64_t seek_table_hits;
  int64_t pixel_cache_hits;
};

// A bad sample is a `Failure` in its cell; a shard that cannot be read fails the job.
//
// Note [Buffer lifetime]
// The job borrows its slots. Their owner must keep them until the job has been waited for, also
// after cancelling it. The job itself may live longer, in a pool's queue, but writes no more.
class BatchJob final : public Job {
 public:
  // With `fetches`, all members come from those. Without, it reads them itself.
  BatchJob(std::shared_ptr<const ReadSpec> spec, std::vector<Request> requests,
           std::vector<Slots> slots, Fetches fetches = {});

  void cancel() override;

  const ReadSpec& spec() const { return *spec_; }
  // After `wait`: one for each request.
  std::span<Cell> cells(size_t field);
  // After `wait`: a sample whose seek table was damaged or made for other bytes, or -1.
  int64_t sample_with_bad_seek_table() const { return bad_seek_table_; }
  Timings timings() const;

 private:
  void run(size_t task) override;
  void read_sample(size_t task, const index::Index::Located& sample);
  std::optional<Result> run_on_header(size_t shard, tar::Extent extent,
                                      const FieldOperation& operation, Buffer& buffer);
  std::vector<std::string_view> read(size_t shard, std::span<const tar::Extent> extents,
                                     Buffer& buffer);
  std::string seek_table(size_t task, const index::Index::Located& sample, size_t member);
  std::optional<Result> run_operation(size_t task, size_t field, Input input);

  std::shared_ptr<const ReadSpec> spec_;
  std::vector<Request> requests_;
  std::vector<Slots> slots_;
  Fetches fetches_;
  std::vector<std::vector<Cell>> cells_;  // By field, then by request.
  std::atomic<int64_t> bad_seek_table_ = -1;
  std::atomic<bool> cancelled_ = false;
  std::atomic<int64_t> nanoseconds_ = 0;
  std::atomic<int64_t> reading_nanoseconds_ = 0;
  std::atomic<int64_t> slow_reads_ = 0;
  std::atomic<int64_t> seek_table_hits_ = 0;
  std::atomic<int64_t> pixel_cache_hits_ = 0;
};

}  // namespace pyshard::engine
