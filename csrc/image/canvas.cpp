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
  for (Buffer& image : branch_images) image.trim();
  resampler.trim();
}

Canvas::Canvas(Decoder& decoder, int orientation, const DecodeOptions& options, Scratch& scratch)
    : decoder_(&decoder),
      options_(&options),
      scratch_(&scratch),
      images_(&scratch.images),
      orientation_(orientation),
      channels_(options.channels),
      source_size_(orientation_.shown(decoder.size())),
      region_(Rect::all_of(source_size_)),
      pending_(Resampling::identity(source_size_)) {
  geometry_ = {decoder.size(), region_, false, orientation};
}

void Canvas::crop(Rect rect) {
  geometry_.moves.emplace_back(moves::Crop{rect});
  if (pending_.flip) rect.left = size().width - rect.right();
  if (pending_.turn_over) rect.top = size().height - rect.bottom();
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

void Canvas::resize(Size size, Interpolation interpolation, ResizeRule rule) {
  if (size == this->size()) return;
  // An image that follows this one has 8 bits, whatever this one has.
  geometry_.moves.emplace_back(
      moves::Resize{size, interpolation, std::min(rule, ResizeRule::kTorchFloats)});
  if (!defers_resize()) pixels();
  pending_.vertical.out_size = pending_.vertical.count = size.height;
  pending_.horizontal.out_size = pending_.horizontal.count = size.width;
  pending_.interpolation = interpolation;
  pending_.rule = rule;
  resized_ = true;
}

int Canvas::possible_reduction() const {
  if (!resized_ || options_->reducing_gap <= 0) return 1;
  const double room = std::min(1.0 * region_.height / pending_.vertical.out_size,
                               1.0 * region_.width / pending_.horizontal.out_size) /
                      options_->reducing_gap;
  int reduction = 1;
  while (reduction * 2 <= decoder_->max_reduction() && reduction * 2 <= room) reduction *= 2;
  return reduction;
}

void Canvas::reduce(int reduction) {
  reduction_ = reduction;
  source_size_ = {reduce_axis(pending_.vertical, region_.top, region_.height, source_size_.height,
                              reduction_, orientation_.rows_reversed()),
                  reduce_axis(pending_.horizontal, region_.left, region_.width, source_size_.width,
                              reduction_, orientation_.columns_reversed())};
}

void Canvas::flip() {
  geometry_.moves.emplace_back(moves::Flip{false});
  pending_.flip = !pending_.flip;
  geometry_.flipped = !geometry_.flipped;
}

void Canvas::turn_over() {
  geometry_.moves.emplace_back(moves::Flip{true});
  pending_.turn_over = !pending_.turn_over;
}

void Canvas::orient(Orientation orientation) {
  if (orientation.transposed()) {
    const Pixels before = pixels();
    return adopt(orientation.show(before, next_buffer()));
  }
  if (orientation.columns_reversed()) flip();
  if (orientation.rows_reversed()) turn_over();
}

Pixels Canvas::decode(Rect part) {
  Pixels pixels =
      decoder_->decode(orientation_.stored(part, source_size_), reduction_, next_buffer());
  if (pixels.channels > channels_) pixels = rgb_to_grey(pixels);
  return orientation_.upright() ? pixels : orientation_.show(pixels, next_buffer());
}

Pixels Canvas::fetch(Rect part) {
  part.top += region_.top;
  part.left += region_.left;
  return decoder_ == nullptr ? pixels_.crop(part) : decode(part);
}

Rect Canvas::prepare_resampler() {
  if (decoder_ != nullptr) reduce(possible_reduction());
  return scratch_->resampler.prepare(pending_);
}

bool Canvas::gives_rows() const {
  return decoder_ != nullptr && decoder_->gives_rows() && channels_ == 3 && orientation_.upright();
}

// If this returns false, the output may have been written in part.
bool Canvas::resample_while_decoding(Rect part, const Output& output) {
  StripResampler* strips = scratch_->resampler.start_strips(output);
  part.top += region_.top;
  part.left += region_.left;
  if (strips == nullptr || !decoder_->decode_rows(part, reduction_, *strips)) return false;
  strips->finish();
  return true;
}

void Canvas::adopt(const Pixels& pixels) {
  decoder_ = nullptr;
  pixels_ = pixels;
  borrowed_ = false;
  channels_ = pixels.levels_per_pixel();
  region_ = Rect::all_of(pixels.size);
  pending_ = Resampling::identity(pixels.size);
  resized_ = false;
}

Pixels Canvas::pixels() {
  if (defers_resize() && !borrowed_) {
    adopt(fetch(Rect::all_of(size())));
    return pixels_;
  }
  check_transformed_size(size());
  const Rect needed = prepare_resampler();
  if (gives_rows()) {
    const Pixels result = Pixels::allocate(next_buffer(), size(), channels_);
    const Output output({.channels_last = true}, size(), channels_, result.data);
    if (resample_while_decoding(needed, output)) {
      adopt(result);
      return result;
    }
  }
  const Pixels part = fetch(needed);
  const Dtype dtype = scratch_->resampler.gives_floats(part) ? Dtype::kFloat32 : Dtype::kUint8;
  const Pixels result = replace(size(), channels_ * static_cast<int>(bytes_of(dtype)));
  const Format format{.dtype = dtype, .channels_last = true};
  scratch_->resampler.run(part, Output(format, size(), channels_, result.data));
  return result;
}

Pixels Canvas::replace(Size size, int channels) {
  check_transformed_size(size);
  adopt(Pixels::allocate(next_buffer(), size, channels));
  return pixels_;
}

void Canvas::write(const Format& format, void* destination) {
  const Output output(format, size(), channels_, destination);
  const Rect needed = prepare_resampler();
  if (!gives_rows() || !resample_while_decoding(needed, output)) {
    scratch_->resampler.run(fetch(needed), output);
  }
  for (const Erasure& erasure : erasures_) output.erase(erasure);
}

std::vector<Canvas> Canvas::branch(size_t count) {
  if (count == 1) return {*this};
  if (resized_) pixels();  // Once, rather than in each branch.
  std::vector<Canvas> branches(count, *this);
  for (Canvas& branch : branches) {
    branch.images_ = &scratch_->branch_images;
    branch.borrowed_ = true;
  }
  return branches;
}

void Canvas::decode_for(std::span<Canvas> branches) {
  if (branches.size() == 1 || decoder_ == nullptr) return;
  reduction_ = decoder_->max_reduction();
  for (const Canvas& branch : branches) {
    reduction_ = std::min(reduction_, branch.possible_reduction());
  }
  for (Canvas& branch : branches) branch.reduce(reduction_);
  source_size_ = branches.front().source_size_;
  Rect all = branches.front().region_;
  for (const Canvas& branch : branches) all = all.joined(branch.region_);

  const Pixels shared = decode(all);
  for (Canvas& branch : branches) {
    branch.decoder_ = nullptr;
    branch.pixels_ = shared;
    branch.region_.top -= all.top;
    branch.region_.left -= all.left;
  }
}

}  // namespace pyshard::image
