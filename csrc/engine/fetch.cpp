#include "engine/fetch.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/limits.h"
#include "tar/header.h"

namespace pyshard::engine {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kLargestGapBetweenNeighbours = uint64_t{256} << 10;
constexpr uint64_t kLargestPiece = uint64_t{8} << 20;  // Unless one member is larger.

auto start_of(const Piece& piece) { return std::pair(piece.shard, piece.range.begin); }

std::vector<Piece> list_members(const ReadSpec& spec, std::span<const int64_t> samples) {
  spec.index->will_locate(samples);
  std::vector<Piece> members;
  for (size_t i = 0; i < samples.size(); ++i) {
    // The sample's batch meets the same damage to the index, and raises it in its turn.
    try {
      const auto sample = spec.index->locate(samples[i]);
      for (const Wanted& wanted : spec.members_of(sample)) {
        const auto [offset, size, tag] = wanted.extent;
        if (size > limits::kMemberBytes) continue;
        members.push_back({sample.shard, {offset - tar::kBlockBytes, offset + size, 0}, i});
      }
    } catch (const IoError&) {
      continue;
    } catch (const DataError&) {
      continue;
    }
  }
  std::ranges::sort(members, {}, start_of);
  return members;
}

}  // namespace

Reads plan_reads(const ReadSpec& spec, std::span<const int64_t> samples,
                 std::span<const int64_t> indices, bool sparing) {
  if (!indices.empty() && indices.size() != samples.size()) {
    throw std::invalid_argument("one index for each sample");
  }
  std::vector<Piece> pieces;
  size_t last_use = 0;  // Of the latest member.
  const auto joins = [&](const Piece& piece, const Piece& member) {
    if (piece.shard != member.shard) return false;
    if (member.range.begin < piece.range.end) return true;
    if (indices.empty() || member.range.end - piece.range.begin > kLargestPiece) return false;
    const bool neighbours = std::abs(indices[member.first_use] - indices[last_use]) <= 1;
    if (sparing && std::abs(samples[member.first_use] - samples[last_use]) > 1) return false;
    return member.range.begin - piece.range.end <=
           (neighbours ? kLargestGapBetweenNeighbours : kLargestGap);
  };
  std::vector<Piece> members = list_members(spec, samples);
  for (const Piece& member : members) {
    if (pieces.empty() || !joins(pieces.back(), member)) pieces.push_back(member);
    Piece& piece = pieces.back();
    piece.range.end = std::max(piece.range.end, member.range.end);
    piece.first_use = std::min(piece.first_use, member.first_use);
    last_use = member.first_use;
  }
  for (size_t i = 1; i < pieces.size(); ++i)
    pieces[i].range.place = pieces[i - 1].range.end_place();
  return {std::move(members), std::move(pieces)};
}

Fetch::Fetch(std::shared_ptr<const index::Index> index, Reads reads, BufferPool& pool)
    : Job(reads.pieces.size()),
      index_(std::move(index)),
      members_(std::move(reads.members)),
      pieces_(std::move(reads.pieces)),
      order_(pieces_.size()),
      size_(pieces_.empty() ? 0 : pieces_.back().range.end_place()),
      // Few distinct sizes, so that buffers are reused. Pages that are not touched cost nothing.
      memory_(pool.take(size_ > size_t{1} << 30 ? size_ : std::bit_ceil(size_))),
      outcomes_(pieces_.size()),
      unknown_(pieces_.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {},
                    [&](size_t piece) { return std::pair(pieces_[piece].first_use, piece); });
}

std::span<char> Fetch::bytes() const {
  return {reinterpret_cast<char*>(memory_->bytes().data()), size_};
}

bool Fetch::needs(size_t shard, uint64_t begin, uint64_t end) const {
  const auto after = std::ranges::lower_bound(members_, std::pair(shard, end), {}, start_of);
  return after != members_.begin() && after[-1].shard == shard && after[-1].range.end > begin;
}

void Fetch::run(size_t task) {
  const size_t number = order_[task];
  const Piece& piece = pieces_[number];
  if (index_->shard(piece.shard).is_remote()) return;
  try {
    read_ranges(*index_, piece.shard, {&piece.range, 1}, bytes().data());
    finish(number, nullptr);
  } catch (const std::exception&) {
    finish(number, std::current_exception());
  }
}

void Fetch::fill(size_t piece, std::string_view bytes) {
  const Range& range = pieces_.at(piece).range;
  if (bytes.size() != range.end - range.begin) throw std::invalid_argument("not the piece's size");
  std::ranges::copy(bytes, &this->bytes()[range.place]);
  finish(piece, nullptr);
}

void Fetch::fail(size_t piece, std::exception_ptr failure) { finish(piece, std::move(failure)); }

void Fetch::finish(size_t piece, std::exception_ptr failure) {
  {
    const std::lock_guard lock(outcome_mutex_);
    if (outcomes_.at(piece).known) return;
    outcomes_[piece] = {true, std::move(failure)};
    --unknown_;
  }
  changed_.notify_all();
}

void Fetch::cancel() {
  Job::cancel();
  {
    const std::lock_guard lock(outcome_mutex_);
    cancelled_ = true;
  }
  changed_.notify_all();
}

std::optional<std::string_view> Fetch::wait_for(size_t shard, uint64_t begin, uint64_t end,
                                                const std::atomic<bool>& stop) const {
  const auto after = std::ranges::upper_bound(pieces_, std::pair(shard, begin), {}, start_of);
  if (after == pieces_.begin()) return std::nullopt;
  const Piece& piece = *std::prev(after);
  if (piece.shard != shard || end > piece.range.end) return std::nullopt;

  std::unique_lock lock(outcome_mutex_);
  const Outcome& outcome = outcomes_[&piece - pieces_.data()];
  while (!outcome.known) {
    if (cancelled_ || stop) throw Cancelled();
    changed_.wait_for(lock, 20ms);
  }
  if (outcome.failure) std::rethrow_exception(outcome.failure);
  return std::string_view(&bytes()[piece.range.place + (begin - piece.range.begin)], end - begin);
}

bool Fetch::wait_for_all(std::chrono::milliseconds timeout) const {
  std::unique_lock lock(outcome_mutex_);
  changed_.wait_for(lock, timeout, [&] { return unknown_ == 0 || cancelled_; });
  if (unknown_ > 0 && cancelled_) throw Cancelled();
  return unknown_ == 0;
}

std::string_view wait_for(const Fetches& fetches, size_t shard, uint64_t begin, uint64_t end,
                          const std::atomic<bool>& stop) {
  for (const auto& fetch : fetches) {
    if (const auto bytes = fetch->wait_for(shard, begin, end, stop)) return *bytes;
  }
  throw std::logic_error("a member was not read ahead");
}

}  // namespace pyshard::engine
