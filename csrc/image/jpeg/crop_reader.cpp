#include "image/jpeg/crop_reader.h"

#include <algorithm>
#include <cstring>

#include "base/at_exit.h"

namespace pyshard::image::jpeg {
namespace {

constexpr size_t kKeptPoints = size_t{1} << 16;

// A DecodeLane stores each DC as the difference from its component's last one.
void add_up_dc(const Frame& frame, const Predictors& predictors, int mcus, int16_t* values) {
  const size_t mcu_values = size_t{1} * frame.blocks() * kBlockValues;
  const int luma_blocks = frame.luma_blocks();
  for (int c = 0; c < frame.component_count; ++c) {
    const int blocks = c == 0 ? luma_blocks : 1;
    int16_t* dc = values + ptrdiff_t{kBlockValues} * (c == 0 ? 0 : luma_blocks + c - 1);
    int16_t predictor = predictors[c];
    for (int mcu = 0; mcu < mcus; ++mcu) {
      for (int block = 0; block < blocks; ++block) {
        int16_t& value = dc[mcu * mcu_values + size_t{kBlockValues} * block];
        value = predictor = static_cast<int16_t>(predictor + value);
      }
    }
  }
}

}  // namespace

bool CropReader::open(const Frame& frame) {
  frame_ = &frame;
  if (!bits_.reset(frame)) return false;
  if (frame.progressive) return progression_.open(frame, bits_, *kernels_);
  std::string_view rest = frame.scan;
  return codebook_.assign(frame) &&
         bits_.append(rest, frame.mcus.area(), frame.restart_interval, *kernels_) &&
         rest.starts_with(kEndOfImage);
}

void CropReader::trim() {
  bits_.trim();
  survey_.trim();
  if (points_.capacity() > kKeptPoints) points_ = Points();
}

bool CropReader::decode(const Frame& frame, const std::optional<SeekTable>& table, Rect region,
                        int reduction, const Destination& out, std::string* new_table) {
  const AtExit trimming([this] { trim(); });
  if (!open(frame)) return false;
  planes_.assign(frame, region, reduction, *kernels_);
  // libjpeg works on pairs of rows, and the same damage should be noticed.
  if (!frame.progressive && !find_points(table, (region.bottom() - 1) | 1, new_table)) return false;

  for (Runner& runner : runners_) runner.point = nullptr;
  next_point_ = 0;
  whole_rows_ = planes_.mcus().top;
  for (int y = region.top; y < region.bottom(); ++y) {
    const int last_row = planes_.last_row_for(y);
    if (last_row >= whole_rows_ &&
        !(frame.progressive ? decode_progressive_rows(last_row)
                            : decode_rows(planes_.first_row_for(y), last_row))) {
      return false;
    }
    if (const auto* pixels = std::get_if<Pixels>(&out)) {
      planes_.write_row(y, pixels->channels, pixels->row(y - region.top));
    } else {
      planes_.write_row(y, std::get<RowSink*>(out)->next_row());
    }
  }
  return true;
}

bool CropReader::find_points(const std::optional<SeekTable>& table, int last_y,
                             std::string* new_table) {
  const int together = frame_->rows_together;
  const int rows =
      std::min((planes_.last_row_for(last_y) / together + 1) * together, frame_->mcus.height);
  const bool makes_table = !table && new_table != nullptr;
  if (makes_table) *new_table = survey_all(frame_->file);
  const bool is_surveyed = makes_table && !new_table->empty();
  if (!table && !is_surveyed && !survey_.run(*frame_, bits_, codebook_, rows)) return false;
  plan_runs(table);
  if (!table) survey_.locate(points_);
  return std::ranges::all_of(points_, [&](const Point& p) { return p.position < bits_.size(); });
}

// A run stays within a row and a restart interval.
void CropReader::plan_runs(const std::optional<SeekTable>& table) {
  const Rect mcus = planes_.mcus();
  const int spacing = table ? table->spacing() : 1;
  const int left = mcus.left - mcus.left % spacing;
  const int width = mcus.right() - left;
  const int runs = divide_up(width * frame_->blocks(), kBlocksPerRun);
  const int length = divide_up(divide_up(width, runs), spacing) * spacing;
  const int interval = frame_->restart_interval;

  points_.clear();
  for (int row = mcus.top; row < mcus.bottom(); ++row) {
    for (int column = left; column < mcus.right(); column += length) {
      points_.push_back(table ? table->at(row, column) : Point{row, column, 0, {}});
      if (interval == 0) continue;
      const int before = row * frame_->mcus.width;
      const int end = before + std::min(column + length, mcus.right());
      for (int next = (before + column) / interval + 1; next * interval < end; ++next) {
        points_.push_back({row, next * interval - before, bits_.bounds()[next], {}});
      }
    }
  }
}

void CropReader::begin_run(Runner& runner) {
  const Point& point = points_[next_point_++];
  const bool ends_row = next_point_ == points_.size() || points_[next_point_].row != point.row;
  runner.point = &point;
  runner.count = (ends_row ? planes_.mcus().right() : points_[next_point_].column) - point.column;
  const size_t values = size_t{kBlockValues} * runner.count * frame_->blocks();
  runner.buffer.reserve((values + 1) * sizeof(int16_t));
  std::memset(runner.values(), 0, values * sizeof(int16_t));
  runner.lane = {point.position, first_state(0), runner.values(), runner.values() + values};
}

// Brings these rows of MCUs into the planes. Lanes work ahead, as far as the planes have room.
bool CropReader::decode_rows(int first_row, int last_row) {
  while (whole_rows_ <= last_row) {
    std::array<DecodeLane*, kDecodeLanes> busy{};
    size_t count = 0;
    for (Runner& runner : runners_) {
      if (runner.point == nullptr && next_point_ < points_.size() &&
          points_[next_point_].row < first_row + Planes::kKeptRows) {
        begin_run(runner);
      }
      if (runner.point != nullptr) busy[count++] = &runner.lane;
    }
    advance(std::span(busy).first(count), bits_, codebook_);

    whole_rows_ = next_point_ < points_.size() ? points_[next_point_].row : planes_.mcus().bottom();
    for (Runner& runner : runners_) {
      if (runner.point == nullptr) continue;
      if (!runner.lane.done()) {
        whole_rows_ = std::min(whole_rows_, runner.point->row);
        continue;
      }
      const ptrdiff_t values = ptrdiff_t{kBlockValues} * runner.count * frame_->blocks();
      if (runner.lane.out - runner.values() < values) return false;
      const Point& point = *runner.point;
      add_up_dc(*frame_, point.predictors, runner.count, runner.values());
      if (!planes_.add(point.row, point.column, runner.count, runner.values())) return false;
      runner.point = nullptr;
    }
  }
  return true;
}

bool CropReader::decode_progressive_rows(int last_row) {
  const Rect mcus = planes_.mcus();
  for (; whole_rows_ <= last_row; ++whole_rows_) {
    const int16_t* values = progression_.decode(whole_rows_, mcus.left, mcus.right());
    if (values == nullptr || !planes_.add(whole_rows_, mcus.left, mcus.width, values)) return false;
  }
  return true;
}

std::string CropReader::make_seek_table(std::string_view jpeg, const Frame& frame) {
  const AtExit trimming([this] { trim(); });
  return !frame.progressive && open(frame) ? survey_all(jpeg) : std::string();
}

// Surveys the image to its last row, and returns its seek table. Empty if it cannot have one.
std::string CropReader::survey_all(std::string_view jpeg) {
  points_ = SeekTable::plan(jpeg, *frame_);
  if (points_.empty() || !survey_.run(*frame_, bits_, codebook_, frame_->mcus.height)) return {};
  survey_.locate(points_);
  return SeekTable::encode(points_, jpeg, *frame_);
}

}  // namespace pyshard::image::jpeg
