#include "image/pipeline.h"

#include <stdexcept>
#include <string>
#include <utility>

#include "base/at_exit.h"

namespace pyshard::image {
namespace {

// A list of steps on its way through one image.
class Run {
 public:
  Run(std::span<const StepPtr> steps, uint64_t seed) : rest_(steps), seed_(seed) {}

  // Stops at the first step that needs pixels.
  void apply_deferred(Canvas& canvas) {
    while (!rest_.empty() && rest_.front()->defers(canvas)) apply_next(canvas);
  }

  void apply_all(Canvas& canvas) {
    while (!rest_.empty()) apply_next(canvas);
  }

 private:
  void apply_next(Canvas& canvas) {
    Random random(extend(seed_, drawn_));
    rest_.front()->apply(canvas, random);
    if (rest_.front()->draws()) ++drawn_;
    rest_ = rest_.subspan(1);
  }

  std::span<const StepPtr> rest_;
  uint64_t seed_;
  uint64_t drawn_ = 0;
};

// Does to a canvas what was done to another.
struct Replay {
  Canvas& canvas;

  void operator()(const moves::Crop& m) const { canvas.crop(m.rect); }
  void operator()(const moves::Resize& m) const { canvas.resize(m.size, m.interpolation, m.rule); }
  void operator()(const moves::Flip& m) const { m.vertical ? canvas.turn_over() : canvas.flip(); }
  void operator()(const moves::Pad& m) const {
    steps::pad(canvas, m.padding, as_values(m.fill), m.mode);
  }
  void operator()(const moves::Warp& m) const { steps::warp(canvas, m.matrix, m.size, m.style); }
};

void follow(const Geometry& leader, Canvas& canvas) {
  canvas.resize(leader.upright_size(), Interpolation::kBilinear, ResizeRule::kHorizontalFirst);
  for (const Move& move : leader.moves) std::visit(Replay{canvas}, move);
  canvas.geometry().crop = leader.crop;
}

}  // namespace

void check_expected_size(Size size, std::optional<Size> expected) {
  if (!expected || size == *expected) return;
  const auto text = [](Size s) {
    return "(" + std::to_string(s.height) + ", " + std::to_string(s.width) + ")";
  };
  throw DataError("it gives the shape " + text(size) + ", and its bucket has " + text(*expected) +
                  "; sizes= must be heights and widths as the image field sees them");
}

Pipeline::Pipeline(const DecodeOptions& options, Steps shared, std::vector<View> views,
                   uint64_t stream)
    : options_(options), shared_(std::move(shared)), views_(std::move(views)), stream_(stream) {
  if (views_.empty()) throw std::invalid_argument("a pipeline needs a view");
  shapes_ = shapes_from(std::nullopt);
}

Pipeline Pipeline::starting_from(Size size) const {
  Pipeline other = *this;
  other.shapes_ = shapes_from(size);
  return other;
}

Pipeline Pipeline::preceded_by(Steps steps, const DecodeOptions& options, Size size) const {
  steps.insert(steps.end(), shared_.begin(), shared_.end());
  Pipeline other(options, std::move(steps), views_, stream_);
  other.shapes_ = other.shapes_from(size);
  return other;
}

Pipeline Pipeline::giving(Size size) const {
  Pipeline other = *this;
  other.shapes_.front().size = size;
  return other;
}

std::vector<Shape> Pipeline::shapes_from(std::optional<Size> size) const {
  const Shape common = shape_after_all(shared_, {size, options_.channels});
  std::vector<Shape> shapes;
  shapes.reserve(views_.size());
  for (const View& view : views_) shapes.push_back(shape_after_all(view.steps, common));
  return shapes;
}

size_t Pipeline::slot_bytes(size_t view) const {
  const auto& size = shapes_.at(view).size;
  if (!size) throw std::invalid_argument("only images of one size have slots");
  return bytes_for(view, *size);
}

std::vector<Transformed> Pipeline::run(Decoder& decoder, uint64_t seed,
                                       std::span<uint8_t* const> slots, const Geometry* leader,
                                       PixelEntry* entry) const {
  thread_local Scratch scratch;
  const AtExit trimming([] { scratch.trim(); });

  int orientation = decoder.orientation();
  if (leader != nullptr) {
    orientation = leader->orientation_for(decoder.size(), orientation, options_.upright);
  }
  // A leader's moves, which may be random, come before the first step.
  const size_t cached_steps = entry != nullptr && leader == nullptr ? entry->steps() : 0;
  const auto leading = std::span(shared_).first(std::min(cached_steps, shared_.size()));

  auto stored = entry != nullptr ? entry->find(orientation) : std::nullopt;
  DecodeOptions options = options_;
  if (stored) options.channels = stored->channels;
  Canvas trunk(stored ? *stored->decoder : decoder, stored ? 1 : orientation, options, scratch);
  if (stored) {
    trunk.geometry() = std::move(stored->geometry);
  } else if (entry != nullptr) {
    Run(leading, 0).apply_all(trunk);
    if (entry->has_room(trunk.size(), trunk.channels())) {
      entry->store(trunk.pixels(), trunk.geometry());
    }
  }
  if (leader != nullptr) follow(*leader, trunk);
  Run(std::span(shared_).subspan(leading.size()), combine(seed, stream_)).apply_all(trunk);
  return finish(trunk, seed, slots);
}

std::vector<Transformed> Pipeline::finish(Canvas& trunk, uint64_t seed,
                                          std::span<uint8_t* const> slots) const {
  // Each view goes as far as it can without pixels, and so tells which it needs.
  std::vector<Canvas> canvases = trunk.branch(views_.size());
  std::vector<Run> runs;
  runs.reserve(views_.size());
  for (size_t view = 0; view < views_.size(); ++view) {
    runs.emplace_back(views_[view].steps, combine(seed, ~stream_, view));
    runs[view].apply_deferred(canvases[view]);
  }
  trunk.decode_for(canvases);

  std::vector<Transformed> results;
  results.reserve(views_.size());
  for (size_t view = 0; view < views_.size(); ++view) {
    Canvas& canvas = canvases[view];
    runs[view].apply_all(canvas);
    check_transformed_size(canvas.size());
    check_expected_size(canvas.size(), shapes_[view].size);
    auto& [geometry, values, bytes] = results.emplace_back();
    geometry = std::move(canvas.geometry());
    geometry.size = canvas.size();
    if (slots.empty()) bytes = bytes_for(view, canvas.size());
    canvas.write(views_[view].format, slots.empty() ? values.reserve(bytes) : slots[view]);
  }
  return results;
}

}  // namespace pyshard::image
