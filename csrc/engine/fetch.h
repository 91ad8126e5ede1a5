// The bytes of samples that will soon be decoded, in as few reads as makes sense.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/buffer_pool.h"
#include "engine/job.h"
#include "engine/member_reader.h"
#include "engine/read_spec.h"

namespace pyshard::engine {

// One read. Each member in it follows its header.
struct Piece {
  size_t shard;
  Range range;
  size_t first_use;  // Among the samples.
};

// Both lists are in the order of the shards' bytes.
struct Reads {
  std::vector<Piece> members;
  std::vector<Piece> pieces;
};

// `indices` are the samples' places in their dataset. Neighbours there share a read even across a
// gap, which no other rank will need. Without `indices`, each member is a piece of its own.
// With `sparing`, only neighbours in the shard share a read, so no other sample's bytes are read.
Reads plan_reads(const ReadSpec& spec, std::span<const int64_t> samples,
                 std::span<const int64_t> indices, bool sparing = false);

// As a job, it reads the pieces of local shards, in the order of their first use. Those of remote
// shards are for its owner to `fill` or `fail`. Any thread may call it.
class Fetch final : public Job {
 public:
  Fetch(std::shared_ptr<const index::Index> index, Reads reads, BufferPool& pool);

  const index::Index& index() const { return *index_; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  // The pieces' numbers, by first use.
  const std::vector<size_t>& order() const { return order_; }
  // The pieces, one after another.
  std::span<char> bytes() const;

  // False if these bytes only lie between members, so that `fill` may give any others.
  bool needs(size_t shard, uint64_t begin, uint64_t end) const;

  // Each piece takes one of these two calls.
  void fill(size_t piece, std::string_view bytes);
  void fail(size_t piece, std::exception_ptr failure);
  void cancel() override;

  // Waits for these bytes, or gives nothing if no piece has them. Throws what their piece failed
  // with, or Cancelled once the fetch is cancelled or `stop` is set.
  std::optional<std::string_view> wait_for(size_t shard, uint64_t begin, uint64_t end,
                                           const std::atomic<bool>& stop) const;
  // Whether every piece has been filled or has failed.
  bool wait_for_all(std::chrono::milliseconds timeout) const;

 private:
  struct Outcome {
    bool known = false;
    std::exception_ptr failure;
  };

  void run(size_t task) override;
  void finish(size_t piece, std::exception_ptr failure);

  std::shared_ptr<const index::Index> index_;
  std::vector<Piece> members_;
  std::vector<Piece> pieces_;
  std::vector<size_t> order_;
  size_t size_;
  std::unique_ptr<BufferPool::Lease> memory_;

  mutable std::mutex outcome_mutex_;  // Guards everything below.
  mutable std::condition_variable changed_;
  std::vector<Outcome> outcomes_;
  size_t unknown_;
  bool cancelled_ = false;
};

using Fetches = std::vector<std::shared_ptr<const Fetch>>;

// As Fetch::wait_for, from whichever has the bytes. One must.
std::string_view wait_for(const Fetches& fetches, size_t shard, uint64_t begin, uint64_t end,
                          const std::atomic<bool>& stop);

}  // namespace pyshard::engine
