#pragma once

#include <string>
#include <utility>
#include <vector>

#include "engine/job.h"
#include "index/segment.h"

namespace pyshard::engine {

// Indexes shards, one to a task.
class ScanJob final : public Job {
 public:
  explicit ScanJob(std::vector<std::string> paths)
      : Job(paths.size()), paths_(std::move(paths)), entries_(paths_.size()) {}

  void cancel() override {
    control_.cancelled = true;
    Job::cancel();
  }

  uint64_t bytes_done() const { return control_.bytes_done; }

  // After `wait`: a segment that holds all the entries, in the order of the paths.
  std::string segment() const {
    check();
    std::vector<index::EntryView> views;
    views.reserve(entries_.size());
    for (const auto& [summary, table] : entries_) views.push_back({summary, table});
    return index::encode_segment(views);
  }

 private:
  void run(size_t task) override { entries_[task] = index::scan_shard(paths_[task], control_); }

  std::vector<std::string> paths_;
  std::vector<index::Entry> entries_;
  tar::ScanControl control_;
};

}  // namespace pyshard::engine
