#include "image/jpeg/progression.h"

#include <algorithm>
#include <cstring>

namespace pyshard::image::jpeg {
namespace {

constexpr size_t kMostScans = 64;  // Encoders write about 10.
constexpr int kLargestShift = 13;

// The low bits of each value that no scan has brought yet.
class Missing {
 public:
  explicit Missing(int components) {
    for (int c = 0; c < components; ++c) bits_[c].fill(kAll);
  }

  // False if the scan is out of turn.
  bool take(const ScanHeader& scan) {
    const bool has_band =
        scan.first == 0 ? scan.last == 0
                        : scan.count == 1 && scan.first <= scan.last && scan.last < kBlockValues;
    const bool refines = scan.earlier_shift != 0;
    if (!has_band || scan.shift > kLargestShift ||
        (refines && scan.shift != scan.earlier_shift - 1)) {
      return false;
    }
    for (const int c : std::span(scan.components).first(scan.count)) {
      if (scan.first > 0 && bits_[c][0] == kAll) return false;
      for (int k = scan.first; k <= scan.last; ++k) {
        if (bits_[c][k] != (refines ? scan.earlier_shift : kAll)) return false;
        bits_[c][k] = static_cast<uint8_t>(scan.shift);
      }
    }
    return true;
  }

  bool none() const { return bits_ == decltype(bits_){}; }

 private:
  static constexpr uint8_t kAll = 16;
  std::array<std::array<uint8_t, kBlockValues>, kMostComponents> bits_{};
};

}  // namespace

bool Progression::open(const Frame& frame, Bits& bits, const Kernels& kernels) {
  frame_ = &frame;
  bits_ = &bits;
  next_row_ = 0;
  HeaderReader reader;
  Missing missing(frame.component_count);
  std::string_view rest = frame.file.substr(kStartOfImage.size());
  for (count_ = 0; !missing.none(); ++count_) {
    const auto header = reader.next_scan(rest);
    if (!header || count_ == kMostScans || !missing.take(*header)) return false;
    if (count_ == scans_.size()) scans_.emplace_back();
    if (!scans_[count_].open(*header, frame, rest, bits, kernels)) return false;
  }
  return rest.starts_with(kEndOfImage);
}

int16_t* Progression::decode(int row, int left, int right) {
  const size_t bytes = sizeof(int16_t) * kBlockValues * frame_->blocks() * (right - left);
  auto* values = reinterpret_cast<int16_t*>(values_.reserve(bytes));
  std::memset(values, 0, bytes);
  for (; next_row_ <= row; ++next_row_) {
    nonzero_.assign(size_t{1} * frame_->mcus.width * frame_->blocks(), 0);
    const McuRow blocks{frame_, next_row_,      left, next_row_ == row ? right : left,
                        values, nonzero_.data()};
    for (Scan& scan : std::span(scans_).first(count_)) {
      if (!scan.decode(blocks, *bits_)) return nullptr;
    }
  }
  return values;
}

}  // namespace pyshard::image::jpeg
