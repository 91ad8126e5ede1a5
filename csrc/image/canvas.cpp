#include "image/canvas.h"

#include <algorithm>
#include <string>

#include "base/error.h"
#include "base/limits.h"

namespace pyshard::image {
namespace {

// Restates an axis, and the span of the source that it reads, for a source that is `reduction`
// times smaller. Returns the new source's length.
int reduce_axis(Axis& axis, int& start, int& length, int source, int reduction, bool reversed) {
  const int reduced = (source + reduction - 1) / reduction;
  // The last reduced pixel is a partial one, and comes first if the axis is reversed.
  const int from = start + (reversed ? reduced * reduction - source : 0);
  const int to = from + length;
  start = from / reduction;
  length = (to + reduction - 1) / reduction - start;
  axis.in_size = length;
  axis.from = static_cast<float>(from - start * reduction) / static_cast<float>(reduction);
  axis.to = static_cast<float>(to - start * reduction) / static_cast<float>(reduction);
  return reduced;
}

}  // namespace

void check_transformed_size(Size size) {
  if (size.area() > limits::kTransformedPixels) {
    throw DataError("the transform makes an image of " + std::to_string(size.width) + "x" +
                    std::to_string(size.height) + ", over the limit of " +
                    std::to_string(limits::kTransformedPixels) + " pixels");
  }
}

void Scratch::trim() {
  for (Buffer& image : images) image.trim();
  resampler.trim();
}

Canvas::Canvas(Decoder& decoder, const DecodeOptions& options, Scratch& scratch)
    : decoder_(&decoder),
      options_(options),
      scratch_(scratch),
      orientation_(decoder.orientation()),
      channels_(options.channels),
      source_size_(orientation_.shown(decoder.size())),
      region_(Rect::all_of(source_size_)),
      pending_(Resampling::identity(source_size_)) {
  geometry_ = {decoder.size(), region_};
}

void Canvas::crop(Rect rect) {
  if (pending_.flip) rect.left = size().width - rect.right();
  if (!resized_) {
    region_ = {region_.top + rect.top, region_.left + rect.left, rect.height, rect.width};
    pending_.vertical = Axis::identity(rect.height);
    pending_.horizontal = Axis::identity(rect.width);
    return;
  }
  pending_.vertical.first += rect.top;
  pending_.vertical.count = rect.height;
  pending_.horizontal.first += rect.left;
  pending_.horizontal.count = rect.width;
}

void Canvas::resize(Size size, Interpolation interpolation, PassOrder pass_order) {
  if (size == this->size()) return;
  // Rounding keeps a resize from being moved ahead of another resize, or of a flip.
  if (resized_ || pending_.flip) pixels();
  pending_.vertical.out_size = pending_.vertical.count = size.height;
  pending_.horizontal.out_size = pending_.horizontal.count = size.width;
  pending_.interpolation = interpolation;
  pending_.pass_order = pass_order;
  resized_ = true;
  if (decoder_ != nullptr && options_.reducing_gap > 0) reduce();
}

void Canvas::reduce() {
  const double room = std::min(1.0 * region_.height / pending_.vertical.out_size,
                               1.0 * region_.width / pending_.horizontal.out_size) /
                      options_.reducing_gap;
  while (reduction_ * 2 <= decoder_->max_reduction() && reduction_ * 2 <= room) reduction_ *= 2;
  source_size_ = {reduce_axis(pending_.vertical, region_.top, region_.height, source_size_.height,
                              reduction_, orientation_.rows_reversed()),
                  reduce_axis(pending_.horizontal, region_.left, region_.width, source_size_.width,
                              reduction_, orientation_.columns_reversed())};
}

void Canvas::flip() {
  pending_.flip = !pending_.flip;
  geometry_.flipped = !geometry_.flipped;
}

Pixels Canvas::fetch(Rect part) {
  part.top += region_.top;
  part.left += region_.left;
  if (decoder_ == nullptr) return pixels_.crop(part);
  Pixels pixels =
      decoder_->decode(orientation_.stored(part, source_size_), reduction_, next_buffer());
  if (pixels.channels > channels_) pixels = rgb_to_grey(pixels);
  return orientation_.upright() ? pixels : orientation_.show(pixels, next_buffer());
}

void Canvas::adopt(const Pixels& pixels) {
  decoder_ = nullptr;
  pixels_ = pixels;
  channels_ = pixels.channels;
  source_size_ = pixels.size;
  region_ = Rect::all_of(pixels.size);
  pending_ = Resampling::identity(pixels.size);
  resized_ = false;
}

Pixels Canvas::pixels() {
  if (!resized_ && !pending_.flip) {
    adopt(fetch(Rect::all_of(size())));
    return pixels_;
  }
  check_transformed_size(size());
  const Pixels part = fetch(scratch_.resampler.prepare(pending_));
  const Pixels result = replace(size(), channels_);
  scratch_.resampler.run(part, Output({.channels_last = true}, size(), channels_, result.data));
  return result;
}

Pixels Canvas::replace(Size size, int channels) {
  check_transformed_size(size);
  adopt(Pixels::allocate(next_buffer(), size, channels));
  return pixels_;
}

void Canvas::write(const Format& format, void* destination) {
  const Pixels part = fetch(scratch_.resampler.prepare(pending_));
  scratch_.resampler.run(part, Output(format, size(), channels_, destination));
}

}  // namespace pyshard::image
