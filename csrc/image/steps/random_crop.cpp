#include <algorithm>
#include <string>

#include "base/error.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

class RandomCrop final : public Step {
 public:
  RandomCrop(Size size, Padding padding, bool pad_if_needed, Values fill, PadMode mode)
      : size_(size), padding_(padding), pad_if_needed_(pad_if_needed), fill_(fill), mode_(mode) {}

  Shape shape_after(Shape before) const override { return {size_, before.channels}; }
  bool draws() const override { return true; }
  bool defers(const Canvas& canvas) const override {
    return padding_ == Padding() && canvas.size().covers(size_);
  }

  Motion motion() const override { return Motion::kCrop | Motion::kPad | Motion::kRandom; }

  void apply(Canvas& canvas, Random& random) const override {
    pad(canvas, padding_, fill_, mode_);
    if (pad_if_needed_) {
      const int across = std::max(size_.width - canvas.size().width, 0);
      const int down = std::max(size_.height - canvas.size().height, 0);
      pad(canvas, {across, down, across, down}, fill_, mode_);
    }
    const auto [height, width] = canvas.size();
    if (height < size_.height || width < size_.width) {
      throw DataError("RandomCrop needs " + std::to_string(size_.width) + "x" +
                      std::to_string(size_.height) + " pixels and the image has " +
                      std::to_string(width) + "x" + std::to_string(height) +
                      "; resize it first, or set pad_if_needed=True");
    }
    const int top = random.below(height - size_.height + 1);
    const int left = random.below(width - size_.width + 1);
    canvas.geometry().crop = {top, left, size_.height, size_.width};
    canvas.crop(canvas.geometry().crop);
  }

 private:
  Size size_;
  Padding padding_;
  bool pad_if_needed_;
  Values fill_;
  PadMode mode_;
};

}  // namespace

StepPtr random_crop(Size size, Padding padding, bool pad_if_needed, Values fill, PadMode mode) {
  return std::make_shared<RandomCrop>(size, padding, pad_if_needed, fill, mode);
}

}  // namespace pyshard::image::steps
