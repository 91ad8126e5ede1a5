#include "engine/batch_job.h"

#include <stdexcept>
#include <utility>

#include "base/error.h"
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

BatchJob::BatchJob(std::shared_ptr<const Plan> plan, std::vector<Request> requests,
                   std::vector<Slots> slots, Stretches stretches)
    : Job(requests.size()),
      plan_(std::move(plan)),
      requests_(std::move(requests)),
      slots_(std::move(slots)),
      stretches_(std::move(stretches)),
      cells_(slots_.size()) {
  if (slots_.size() != plan_->columns.size()) throw std::invalid_argument("one slot per column");
  for (size_t column = 0; column < slots_.size(); ++column) {
    cells_[column].resize(requests_.size());
    if (slots_[column].empty()) continue;
    const auto& pipeline = plan_->columns[column].pipeline;
    if (!pipeline || slots_[column].size() != pipeline->shapes().size()) {
      throw std::invalid_argument("slots are for images, one for each view");
    }
    for (size_t view = 0; view < slots_[column].size(); ++view) {
      const size_t rows = slots_[column][view].size() / pipeline->slot_bytes(view);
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

Effort BatchJob::effort() const {
  return {1e-9 * static_cast<double>(nanoseconds_),
          1e-9 * static_cast<double>(reading_nanoseconds_), slow_reads_};
}

std::span<Cell> BatchJob::cells(size_t column) {
  check();
  return cells_.at(column);
}

void BatchJob::run(size_t task) {
  const int64_t start = now();
  const auto sample = plan_->index->locate(requests_[task].sample);
  const auto fail = [&](const std::string& cause, int code) {
    throw IoError(plan_->index->shard(sample.shard).name, cause, code,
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
    for (const Wanted& wanted : plan_->members_of(sample)) bytes += wanted.extent.size;
    fail("out of memory with members of " + std::to_string(bytes) + " bytes" + kMemoryAdvice,
         ENOMEM);
  }
}

void BatchJob::read_sample(size_t task, const index::Index::Located& sample) {
  std::vector<size_t> columns;
  std::vector<tar::Extent> extents;
  std::vector<std::string> seek_tables;
  for (const auto& [column, match, extent] : plan_->members_of(sample)) {
    Cell& cell = cells_[column][task];
    cell.source = match.source;
    if (extent.size > limits::kMemberBytes) {
      cell.error = "it has " + std::to_string(extent.size) +
                   " bytes, over the member size limit of " + std::to_string(limits::kMemberBytes);
      continue;
    }
    columns.push_back(column);
    extents.push_back(extent);
    const bool decodes = plan_->columns[column].pipeline && image::fast_jpeg_enabled();
    seek_tables.push_back(decodes ? seek_table(task, sample, match.member) : std::string());
  }

  thread_local Buffer buffer;
  const auto bytes = fetch(sample.shard, extents, buffer);
  for (size_t i = 0; i < columns.size(); ++i) fill(task, columns[i], bytes[i], seek_tables[i]);
  buffer.trim();
}

std::vector<std::string_view> BatchJob::fetch(size_t shard, std::span<const tar::Extent> extents,
                                              Buffer& buffer) {
  const index::Index& index = *plan_->index;
  const int64_t start = now();
  std::vector<std::string_view> members;
  if (stretches_.empty()) members = read_members(index, shard, extents, buffer);
  for (const tar::Extent& extent : extents.subspan(members.size())) {
    const uint64_t begin = extent.offset - tar::kBlockBytes;
    const auto bytes = wait_for(stretches_, shard, begin, extent.offset + extent.size, cancelled_);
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
  try {
    return index::find_seek_table(plan_->index->seek_section(sample.shard), sample.sample_in_shard,
                                  member);
  } catch (const DataError&) {
    bad_seek_table_ = requests_[task].sample;
    return {};
  }
}

void BatchJob::fill(size_t task, size_t column, std::string_view member,
                    std::string_view seek_table) {
  Cell& cell = cells_[column][task];
  const auto& pipeline = plan_->columns[column].pipeline;
  try {
    const auto decoder =
        pipeline ? image::open_image(member, pipeline->options(), seek_table) : nullptr;
    if (!decoder) {
      cell.bytes = member;
      return;
    }
    const Request& request = requests_[task];
    if (!seek_table.empty() && !decoder->has_seek_table()) bad_seek_table_ = request.sample;
    std::vector<uint8_t*> slots(slots_[column].size());
    for (size_t view = 0; view < slots.size(); ++view) {
      slots[view] = &slots_[column][view][request.row * pipeline->slot_bytes(view)];
    }
    cell.views = pipeline->run(*decoder, request.seed, slots);
  } catch (const DataError& error) {
    cell.error = error.what();
  }
}

}  // namespace pyshard::engine
