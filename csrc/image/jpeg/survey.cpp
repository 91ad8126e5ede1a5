// Note [Speculation]
// Without restart markers, only the first block's position is known. The other lanes start at a
// guess, and read nonsense at first. But Huffman codes synchronise by themselves: sooner or later
// such a lane ends a block at the same bit as the true reading does, with the same code to come,
// and from there on it is the true reading. Where that doesn't happen, the true reading goes on
// alone. So a guess can cost time, but cannot change the result.
#include "image/jpeg/survey.h"

#include <algorithm>

#include "image/kernels/vectorize.h"

namespace pyshard::image::jpeg {
namespace {

// All in bits.
constexpr size_t kLongestSymbol = 31;
constexpr size_t kLongestBlock = kBlockValues * kLongestSymbol;
constexpr size_t kShortestBlock = 2;
constexpr size_t kOverlap = 1024;  // Of one lane with the next. Most have synchronised by then.
constexpr size_t kShortestStretch = 2 * kOverlap;
constexpr size_t kLongestStretch = size_t{1} << 16;

// The lanes that are not done, without allocating.
class Busy {
 public:
  void add(SkipLane& lane) { lanes_[count_++] = &lane; }
  std::span<SkipLane* const> lanes() const { return {lanes_.data(), count_}; }

 private:
  std::array<SkipLane*, kSkipLanes> lanes_{};
  size_t count_ = 0;
};

}  // namespace

void Survey::Walker::start(size_t position, size_t block, size_t stop) {
  const size_t most_bits = stop - std::min(position, stop) + Bits::kPeeked + 2 * kLongestSymbol;
  uint8_t* out = notes.reserve((most_bits / kShortestBlock + 1) * sizeof(uint32_t));
  lane = {position, first_state(block), reinterpret_cast<uint32_t*>(out), stop};
}

std::span<const uint32_t> Survey::Walker::ends() const {
  return {reinterpret_cast<const uint32_t*>(notes.data()), lane.out};
}

bool Survey::run(const Frame& frame, const Bits& bits, Codebook& codebook, int rows) {
  frame_ = &frame;
  bits_ = &bits;
  codebook_ = &codebook;
  if (frame.mcus.area() * frame.blocks() * kShortestBlock > bits.size()) return false;
  const size_t blocks = size_t{1} * rows * frame.mcus.width * frame.blocks();
  return bits.bounds().size() > 2 ? follow_restarts(blocks) : speculate(blocks);
}

bool Survey::follow_restarts(size_t blocks) {
  const std::vector<uint32_t>& bounds = bits_->bounds();
  const size_t all = frame_->mcus.area() * frame_->blocks();
  const size_t each = size_t{1} * frame_->restart_interval * frame_->blocks();
  const size_t intervals = (blocks + each - 1) / each;
  starts_.resize(std::min(intervals * each, all));

  // An interval's blocks must end in its last byte. Only the image's may be followed by more.
  const auto keep = [&](size_t interval, std::span<const uint32_t> ends) {
    const size_t count = std::min(each, all - interval * each);
    const uint32_t bound = bounds[interval + 1];
    if (ends.size() < count || ends[count - 1] > bound) return false;
    starts_[interval * each] = bounds[interval];
    std::copy_n(ends.data(), count - 1, starts_.data() + interval * each + 1);
    return ends[count - 1] + 8 > bound || bound == bits_->size();
  };

  constexpr size_t kIdle = SIZE_MAX;
  std::array<size_t, kSkipLanes> walked;
  walked.fill(kIdle);
  for (size_t next = 0;;) {
    Busy busy;
    for (size_t i = 0; i < kSkipLanes; ++i) {
      Walker& walker = walkers_[i];
      if (walked[i] != kIdle && walker.lane.done()) {
        if (!keep(walked[i], walker.ends())) return false;
        walked[i] = kIdle;
      }
      if (walked[i] == kIdle && next < intervals) {
        const size_t longest = bounds[next] + each * kLongestBlock;
        walker.start(bounds[next], 0, std::min<size_t>(bounds[next + 1], longest));
        walked[i] = next++;
      }
      if (walked[i] != kIdle) busy.add(walker.lane);
    }
    if (busy.lanes().empty()) return true;
    advance(busy.lanes(), *bits_, *codebook_);
  }
}

// See Note [Speculation].
bool Survey::speculate(size_t blocks) {
  const size_t all = frame_->mcus.area() * frame_->blocks();
  starts_.assign(1, 0);
  while (starts_.size() <= blocks) {
    const size_t found = starts_.size() - 1;
    if (starts_.back() >= bits_->size()) return false;
    const size_t expected = (bits_->size() - starts_.back()) * (blocks - found) / (all - found);
    if (expected < kSkipLanes * kShortestStretch) {
      if (!walk_on()) return false;
      continue;
    }
    const size_t waves = (expected - 1) / (kSkipLanes * kLongestStretch) + 1;
    walk_together(expected / (waves * kSkipLanes));
    if (walkers_[0].ends().empty()) return false;
    append(walkers_[0].ends());
    for (size_t i = 1; i < kSkipLanes && starts_.size() <= blocks; ++i) {
      if (!join(walkers_[i])) break;
    }
  }
  return starts_.at(blocks) <= bits_->size();
}

void Survey::walk_together(size_t stretch) {
  const size_t first = starts_.back();
  const auto stop_of = [&](size_t i) {
    return std::min<size_t>(first + (i + 1) * stretch + kOverlap, bits_->size());
  };
  for (size_t i = 0; i < kSkipLanes; ++i) {
    const size_t block = i == 0 ? (starts_.size() - 1) % frame_->blocks() : 0;
    walkers_[i].start(first + i * stretch, block, stop_of(i));
  }
  while (true) {
    Busy busy;
    for (size_t i = 0; i < kSkipLanes; ++i) {
      SkipLane& lane = walkers_[i].lane;
      // A bad code soon after a guess says that the guess was wrong.
      if (i > 0 && lane.stop == 0 && lane.position + stretch / 2 < stop_of(i)) {
        walkers_[i].start(lane.position + 1, 0, stop_of(i));
      }
      if (!lane.done()) busy.add(lane);
    }
    if (busy.lanes().empty()) return;
    advance(busy.lanes(), *bits_, *codebook_);
  }
}

// Takes over what `next` found from where it agrees with the true reading, which goes on until
// then, or until it has passed all that. False if the true reading can't go on.
bool Survey::join(const Walker& next) {
  const std::span<const uint32_t> ends = next.ends();
  if (ends.empty()) return true;
  const size_t period = codebook_->period();
  size_t block = std::ranges::lower_bound(starts_, ends.front()) - starts_.begin();
  for (size_t guess = 0; guess < ends.size();) {
    if (block == starts_.size() && !walk_on()) return false;
    const uint32_t truth = starts_[block];
    if (truth == ends[guess] && block % period == (guess + 1) % period) {
      starts_.resize(block + 1);
      append(ends.subspan(guess + 1));
      break;
    }
    block += truth <= ends[guess] ? 1 : 0;
    guess += truth >= ends[guess] ? 1 : 0;
  }
  return true;
}

// Finds at least one more block, or returns false.
bool Survey::walk_on() {
  const size_t stop = std::min<size_t>(starts_.back() + kLongestBlock, bits_->size());
  lone_.start(starts_.back(), (starts_.size() - 1) % frame_->blocks(), stop);
  SkipLane* const lane = &lone_.lane;
  advance({&lane, 1}, *bits_, *codebook_);
  append(lone_.ends());
  return !lone_.ends().empty();
}

void Survey::append(std::span<const uint32_t> ends) {
  starts_.insert(starts_.end(), ends.begin(), ends.end());
}

void Survey::locate(Points& points) const {
  codebook_->decode_machine();
  if (frame_->component_count == 1) return locate<1, 0>(points);
  if (frame_->luma_blocks() == 1) return locate<1, 2>(points);
  return frame_->luma_blocks() == 2 ? locate<2, 2>(points) : locate<4, 2>(points);
}

// Adds up the DC differences of all blocks before the last point.
template <size_t kLumaBlocks, size_t kChromaBlocks>
void Survey::locate(Points& points) const {
  constexpr size_t kBlocks = kLumaBlocks + kChromaBlocks;
  vectorized([&] {
    const size_t interval = frame_->restart_interval;
    const uint8_t* data = bits_->data();
    std::array<const Symbol*, kBlocks> tables;
    for (size_t block = 0; block < kBlocks; ++block) tables[block] = codebook_->dc_table(block);
    std::array<uint64_t, kMostComponents> sums{};
    const uint32_t* next = starts_.data();  // The first MCU that `sums` leave out.
    for (Point& point : points) {
      const size_t mcu = size_t{1} * point.row * frame_->mcus.width + point.column;
      const uint32_t* const wanted = &starts_[mcu * kBlocks];
      if (interval != 0 && wanted - mcu % interval * kBlocks > next) {
        sums = {};
        next = wanted - mcu % interval * kBlocks;
      }
      for (; next < wanted; next += kBlocks) {
#pragma GCC unroll 6
        for (size_t block = 0; block < kBlocks; ++block) {
          const uint64_t bits = Bits::peek(data, next[block]);
          const Symbol& dc = tables[block][bits >> (64 - kDcBits)];
          uint64_t& sum = sums[block < kLumaBlocks ? 0 : block - kLumaBlocks + 1];
          if (dc.length != 0) [[likely]] {
            sum += dc.value(bits);
          } else {
            sum += codebook_->read(first_state(block), bits).value(bits);
          }
        }
      }
      point.position = *wanted;
      point.predictors = {static_cast<int16_t>(sums[0]), static_cast<int16_t>(sums[1]),
                          static_cast<int16_t>(sums[2])};
    }
  });
}

void Survey::trim() {
  constexpr size_t kKeptBlocks = size_t{4} << 20;
  if (starts_.capacity() > kKeptBlocks) starts_ = std::vector<uint32_t>();
  for (Walker& walker : walkers_) walker.notes.trim();
}

}  // namespace pyshard::image::jpeg
