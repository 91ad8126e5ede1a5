#include "engine/batch_job.h"

#include <algorithm>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/hash.h"
#include "base/limits.h"
#include "engine/member_reader.h"
#include "tar/header.h"

namespace pyshard::engine {
namespace {

constexpr const char* kMemoryAdvice =
    "; allow the process more, or lower num_threads, or refuse such images with max_pixels";

int64_t now() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

}  // namespace

BatchJob::BatchJob(std::shared_ptr<const ReadSpec> spec, std::vector<Request> requests,
                   std::vector<Slots> slots, Fetches fetches)
    : Job(requests.size()),
      spec_(std::move(spec)),
      requests_(std::move(requests)),
      slots_(std::move(slots)),
      fetches_(std::move(fetches)),
      cells_(slots_.size()) {
  if (slots_.size() != spec_->fields.size()) throw std::invalid_argument("one slot per field");
  for (size_t field = 0; field < slots_.size(); ++field) {
    cells_[field].resize(requests_.size());
    if (slots_[field].empty()) continue;
    const auto& operation = spec_->fields[field].operation;
    if (!operation || slots_[field].size() != operation->views()) {
      throw std::invalid_argument("slots are for images, one for each view");
    }
    for (size_t view = 0; view < slots_[field].size(); ++view) {
      const size_t rows = slots_[field][view].size() / operation->slot_bytes(view);
      for (const Request& request : requests_) {
        if (request.row >= rows) throw std::invalid_argument("the batch is too small");
      }
    }
  }
}

void BatchJob::cancel() {
  cancelled_ = true;
  Job::cancel();
}

Timings BatchJob::timings() const {
  return {1e-9 * static_cast<double>(nanoseconds_),
          1e-9 * static_cast<double>(reading_nanoseconds_), slow_reads_, seek_table_hits_,
          pixel_cache_hits_};
}

std::span<Cell> BatchJob::cells(size_t field) {
  check();
  return cells_.at(field);
}

void BatchJob::run(size_t task) {
  if (requests_[task].sample < 0) return;
  const int64_t start = now();
  const auto sample = spec_->index->locate(requests_[task].sample);
  const auto fail = [&](const std::string& cause, int code) {
    throw IoError(spec_->index->shard(sample.shard).name, cause, code,
                  std::string(sample.record.key));
  };
  try {
    read_sample(task, sample);
    nanoseconds_ += now() - start;
  } catch (const IoError& error) {
    fail(error.what(), error.code);
  } catch (const DataError& error) {  // The index's: a sample's own are kept in its cells.
    fail(error.what(), 0);
  } catch (const OutOfMemory& error) {
    fail(error.what() + std::string(kMemoryAdvice), ENOMEM);
  } catch (const std::bad_alloc&) {
    uint64_t bytes = 0;
    for (const Wanted& wanted : spec_->members_of(sample)) bytes += wanted.extent.size;
    fail("out of memory with members of " + std::to_string(bytes) + " bytes" + kMemoryAdvice,
         ENOMEM);
  }
}

void BatchJob::read_sample(size_t task, const index::Index::Located& sample) {
  thread_local Buffer buffer;
  std::vector<Wanted> members = spec_->members_of(sample);
  // Followers come after their leaders. A field's own members stay together.
  std::ranges::sort(members, {}, [&](const Wanted& each) {
    return std::tuple(spec_->fields[each.field].leader.has_value(), each.field, each.match.source);
  });

  std::vector<std::pair<size_t, Cell*>> targets;
  std::vector<tar::Extent> extents;
  std::vector<std::string> seek_tables;
  for (size_t i = 0; i < members.size(); ++i) {
    const auto& [field, match, extent] = members[i];
    Cell& first = cells_[field][task];
    const bool is_further = i > 0 && members[i - 1].field == field;
    if (is_further) first.further.reserve(members.size());  // So that no target moves.
    Cell& cell = is_further ? first.further.emplace_back() : first;
    cell.source = match.source;
    if (extent.size > limits::kMemberBytes) {
      cell.result =
          Failure{"it has " + std::to_string(extent.size) +
                  " bytes, over the member size limit of " + std::to_string(limits::kMemberBytes)};
      continue;
    }
    const FieldSpec& spec = spec_->fields[field];
    if (spec.operation && spec.operation->reads_header_only() && fetches_.empty()) {
      if (auto result = run_on_header(sample.shard, extent, *spec.operation, buffer)) {
        cell.result = std::move(*result);
        continue;
      }
    }
    targets.emplace_back(field, &cell);
    extents.push_back(extent);
    seek_tables.push_back(spec.uses_seek_tables() ? seek_table(task, sample, match.member)
                                                  : std::string());
  }

  const auto bytes = read(sample.shard, extents, buffer);
  for (size_t i = 0; i < targets.size(); ++i) {
    const auto& [field, cell] = targets[i];
    const uint64_t place = combine(sample.shard, extents[i].offset);
    auto result = run_operation(task, field,
                                {.bytes = bytes[i], .seek_table = seek_tables[i], .place = place});
    cell->result = result ? std::move(*result) : Encoded{std::string(bytes[i])};
  }
  buffer.trim();
}

// Most headers are short. Those of cameras hold a thumbnail and a colour profile.
std::optional<Result> BatchJob::run_on_header(size_t shard, tar::Extent extent,
                                              const FieldOperation& operation, Buffer& buffer) {
  const uint64_t whole = extent.size;
  for (extent.size = 1024; extent.size < whole; extent.size *= 8) {
    const std::string_view head = read(shard, {&extent, 1}, buffer)[0];
    if (auto result = operation.run({.bytes = head, .is_whole = false})) return result;
  }
  return std::nullopt;
}

std::vector<std::string_view> BatchJob::read(size_t shard, std::span<const tar::Extent> extents,
                                             Buffer& buffer) {
  const index::Index& index = *spec_->index;
  const int64_t start = now();
  std::vector<std::string_view> members;
  if (fetches_.empty()) members = read_members(index, shard, extents, buffer);
  for (const tar::Extent& extent : extents.subspan(members.size())) {
    const uint64_t begin = extent.offset - tar::kBlockBytes;
    const auto bytes = wait_for(fetches_, shard, begin, extent.offset + extent.size, cancelled_);
    members.push_back(checked_member(index, shard, extent, bytes));
  }
  const int64_t taken = now() - start;
  reading_nanoseconds_ += taken;

  // The page cache needs less than this to open a file, and to copy each byte.
  int64_t warm_nanoseconds = 50'000;
  for (const std::string_view member : members) warm_nanoseconds += std::ssize(member) / 2;
  if (taken > warm_nanoseconds) ++slow_reads_;
  return members;
}

std::string BatchJob::seek_table(size_t task, const index::Index::Located& sample, size_t member) {
  const auto* section = spec_->index->seek_section(sample.shard);
  if (section == nullptr) return {};
  try {
    return index::find_seek_table(section->bytes, sample.sample_in_shard, member);
  } catch (const DataError&) {
    bad_seek_table_ = requests_[task].sample;
    return {};
  }
}

std::optional<Result> BatchJob::run_operation(size_t task, size_t field, Input input) {
  const FieldSpec& spec = spec_->fields[field];
  if (!spec.operation) return std::nullopt;
  const Request& request = requests_[task];
  std::vector<uint8_t*> slots(slots_[field].size());
  for (size_t view = 0; view < slots.size(); ++view) {
    slots[view] = &slots_[field][view][request.row * spec.operation->slot_bytes(view)];
  }
  input.seed = request.seed;
  input.slots = slots;
  if (spec.leader) {
    const auto* leader = std::get_if<Decoded>(&cells_.at(*spec.leader)[task].result);
    if (leader == nullptr) return std::nullopt;  // Python decodes the leader, and then this.
    input.leader = &leader->views.front().geometry;
  }
  try {
    auto result = spec.operation->run(input);
    if (const auto* decoded = result ? std::get_if<Decoded>(&*result) : nullptr) {
      if (decoded->rejected_seek_table) bad_seek_table_ = request.sample;
      if (decoded->used_seek_table) ++seek_table_hits_;
      if (decoded->used_cached_pixels) ++pixel_cache_hits_;
    }
    return result;
  } catch (const DataError& error) {
    return Failure{error.what()};
  }
}

}  // namespace pyshard::engine
