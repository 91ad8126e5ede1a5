#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "engine/job.h"
#include "index/index.h"

namespace pyshard::engine {

inline constexpr std::array<std::string_view, 4> kJpegExtensions{"jpg", "jpeg", "jpe", "jfif"};

// Makes the seek tables of one shard's JPEGs. An image that can't have one is passed over.
class SeekJob final : public Job {
 public:
  SeekJob(std::shared_ptr<const index::Index> index, size_t shard);

  uint64_t bytes_done() const { return bytes_done_; }
  // After `wait`.
  std::string section() const;

 private:
  void run(size_t sample) override;

  std::shared_ptr<const index::Index> index_;
  size_t shard_;
  std::vector<std::string> tables_;  // By sample.
  std::atomic<uint64_t> bytes_done_ = 0;
};

// The bytes that a SeekJob reads: those of the members that are named as JPEGs.
uint64_t jpeg_bytes(const index::Index& index, size_t shard);

}  // namespace pyshard::engine
