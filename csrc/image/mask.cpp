#include "image/mask.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "base/at_exit.h"
#include "image/codecs/registry.h"

namespace pyshard::image {
namespace {

Interpolation nearest_for(const moves::Resize& resize) {
  const bool is_exact = resize.interpolation == Interpolation::kNearestExact;
  return is_exact ? Interpolation::kNearestExact : Interpolation::kNearest;
}

// A mask on its way. The value at (y, x) lies at `rows[y] + columns[x]`, or is the fill if either
// is negative. So only a warp has to move any values.
template <typename T>
class Follower {
 public:
  // With `levels`, the plane holds bytes that stand for those.
  Follower(const Plane& plane, const char* levels, T fill) : levels_(levels), fill_(fill) {
    start_from(plane);
  }

  Size size() const { return {static_cast<int>(rows_.size()), static_cast<int>(columns_.size())}; }

  void follow(const Geometry& leader, std::optional<bool> upright) {
    const Orientation turn(leader.orientation_for(size(), 1, upright));
    resize(turn.shown(leader.upright_size()), Interpolation::kNearestExact);
    if (turn.transposed()) std::swap(rows_, columns_);
    if (turn.rows_reversed()) (*this)(moves::Flip{true});
    if (turn.columns_reversed()) (*this)(moves::Flip{false});
    for (auto move = leader.moves.begin(); move != leader.moves.end(); ++move) {
      const auto* resizing = std::get_if<moves::Resize>(&*move);
      const auto* crop =
          move + 1 == leader.moves.end() ? nullptr : std::get_if<moves::Crop>(&move[1]);
      if (resizing != nullptr && crop != nullptr) {  // The whole may be too large to list.
        resize(resizing->size, nearest_for(*resizing), crop->rect);
        ++move;
      } else {
        std::visit(*this, *move);
      }
    }
  }

  void write(uint8_t* out) const {
    const size_t row_bytes = columns_.size() * sizeof(T);
    for (size_t y = 0; y < rows_.size(); ++y, out += row_bytes) {
      if (y > 0 && rows_[y] == rows_[y - 1]) {
        std::memcpy(out, out - row_bytes, row_bytes);
        continue;
      }
      const Source source = as_source();
      const ptrdiff_t row = rows_[y];
      uint8_t* to = out;
      for (const ptrdiff_t column : columns_) to = put(to, source.at(row, column));
    }
  }

  void operator()(const moves::Crop& m) {
    pick(rows_, m.rect.height, [&](int i) { return m.rect.top + i; });
    pick(columns_, m.rect.width, [&](int i) { return m.rect.left + i; });
  }

  void operator()(const moves::Resize& m) { resize(m.size, nearest_for(m)); }
  void operator()(const moves::Flip& m) { std::ranges::reverse(m.vertical ? rows_ : columns_); }

  void operator()(const moves::Pad& m) {
    const Size in = size();
    const Size out = m.padding.around(in);
    pick(rows_, out.height,
         [&](int i) { return padded_source(i - m.padding.top, in.height, m.mode); });
    pick(columns_, out.width,
         [&](int i) { return padded_source(i - m.padding.left, in.width, m.mode); });
  }

  void operator()(const moves::Warp& m) {
    const ptrdiff_t stride = m.size.width * ptrdiff_t{sizeof(T)};
    Buffer warped;
    uint8_t* to = warped.reserve(stride * m.size.height);
    const Source source = as_source();
    for_nearest_in_torch(m.matrix, size(), m.size, [&](auto rows, auto columns) {
      for (size_t i = 0; i < rows.size(); ++i) {
        const auto y = static_cast<size_t>(rows[i]);
        const auto x = static_cast<size_t>(columns[i]);
        const bool is_inside = y < rows_.size() && x < columns_.size();
        to = put(to, is_inside ? source.at(rows_[y], columns_[x]) : fill_);
      }
    });
    memory_ = std::move(warped);
    levels_ = nullptr;
    start_from({memory_.data(), m.size, stride, sizeof(T)});
  }

 private:
  using Offsets = std::vector<ptrdiff_t>;

  // A copy of what the inner loops need, which their writes cannot be taken to change.
  struct Source {
    const uint8_t* data;
    const char* levels;
    T fill;

    T at(ptrdiff_t row, ptrdiff_t column) const {
      if ((row | column) < 0) return fill;
      const uint8_t* stored = data + row + column;
      return levels == nullptr ? load<T>(stored) : load<T>(levels + *stored * sizeof(T));
    }
  };

  Source as_source() const { return {data_, levels_, fill_}; }

  static uint8_t* put(uint8_t* to, T value) {
    std::memcpy(to, &value, sizeof value);
    return to + sizeof value;
  }

  template <typename From>
  static void pick(Offsets& offsets, int count, From from) {
    Offsets picked(count);
    for (int i = 0; i < count; ++i) picked[i] = from(i) < 0 ? -1 : offsets[from(i)];
    offsets = std::move(picked);
  }

  void start_from(const Plane& plane) {
    data_ = plane.data;
    rows_.resize(plane.size.height);
    columns_.resize(plane.size.width);
    for (ptrdiff_t y = 0; y < plane.size.height; ++y) rows_[y] = y * plane.stride;
    for (size_t x = 0; x < columns_.size(); ++x) {
      columns_[x] = static_cast<ptrdiff_t>(x * plane.item_bytes);
    }
  }

  void resize(Size to, Interpolation nearest, std::optional<Rect> kept = std::nullopt) {
    const Rect part = kept.value_or(Rect::all_of(to));
    const auto along = [nearest](Offsets& offsets, int out_size, int first, int count) {
      Axis axis = Axis::identity(static_cast<int>(offsets.size()));
      axis.out_size = out_size;
      axis.first = first;
      axis.count = count;
      Filter filter;
      filter.compute(axis, nearest, ResizeRule::kTorchBytes);
      pick(offsets, count, [&](int i) { return filter.in_first + filter.outputs[i].first; });
    };
    along(rows_, to.height, part.top, part.height);
    along(columns_, to.width, part.left, part.width);
  }

  const uint8_t* data_ = nullptr;
  const char* levels_;
  T fill_;
  Offsets rows_;
  Offsets columns_;
  Buffer memory_;
};

uint8_t largest_in(const Pixels& pixels) {
  uint8_t largest = 0;
  for (int y = 0; y < pixels.size.height; ++y) {
    largest = std::max(largest, std::ranges::max(std::span(pixels.row(y), pixels.row_bytes())));
  }
  return largest;
}

}  // namespace

MaskPipeline::MaskPipeline(std::string fill, std::string levels, std::optional<Size> size,
                           int64_t max_pixels, std::optional<bool> upright)
    : fill_(std::move(fill)), levels_(std::move(levels)), size_(size) {
  if (!std::has_single_bit(fill_.size()) || fill_.size() > 8) {
    throw std::invalid_argument("a value has 1, 2, 4 or 8 bytes");
  }
  options_.channels = 1;
  options_.max_pixels = max_pixels;
  options_.stored_values = true;
  options_.upright = upright;
}

size_t MaskPipeline::slot_bytes() const {
  if (!size_) throw std::invalid_argument("only masks of one size have slots");
  return size_->area() * fill_.size();
}

void MaskPipeline::check_size(int64_t height, int64_t width) const {
  image::check_size(height, width, options_);
}

std::optional<Transformed> MaskPipeline::run(std::string_view bytes, const Geometry* leader,
                                             uint8_t* slot) const {
  const auto decoder = bytes.starts_with("\x89PNG") ? open_image(bytes, options_) : nullptr;
  if (!decoder) return std::nullopt;
  thread_local Buffer buffer;
  const AtExit trimming([] { buffer.trim(); });
  const Pixels pixels = decoder->decode(Rect::all_of(decoder->size()), 1, buffer);
  const size_t levels = levels_.size() / fill_.size();
  if (levels < 256 && largest_in(pixels) >= levels) return std::nullopt;
  return follow({pixels.data, pixels.size, pixels.stride, 1}, levels_.data(), leader, slot);
}

Transformed MaskPipeline::run(const Plane& plane, const Geometry* leader, uint8_t* slot) const {
  if (plane.item_bytes != fill_.size()) throw std::invalid_argument("not the output's type");
  check_size(plane.size.height, plane.size.width);
  return follow(plane, nullptr, leader, slot);
}

Transformed MaskPipeline::follow(const Plane& plane, const char* levels, const Geometry* leader,
                                 uint8_t* slot) const {
  Transformed result;
  const auto with = [&]<typename T>(T /*type*/) {
    Follower<T> follower(plane, levels, load<T>(fill_.data()));
    if (leader != nullptr) follower.follow(*leader, options_.upright);
    result.geometry.size = follower.size();
    check_expected_size(follower.size(), size_);
    if (slot == nullptr) result.bytes = follower.size().area() * sizeof(T);
    follower.write(slot != nullptr ? slot : result.values.reserve(result.bytes));
  };
  if (fill_.size() == 1) with(uint8_t{});
  if (fill_.size() == 2) with(uint16_t{});
  if (fill_.size() == 4) with(uint32_t{});
  if (fill_.size() == 8) with(uint64_t{});
  return result;
}

}  // namespace pyshard::image
