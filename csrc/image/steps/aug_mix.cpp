#include <algorithm>
#include <utility>

#include "image/kernels/vectorize.h"
#include "image/ops/adjust.h"
#include "image/ops/distributions.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

Pixels copy_to(const Pixels& to, const Pixels& from) {
  for (int y = 0; y < to.size.height; ++y) std::copy_n(from.row(y), to.row_bytes(), to.row(y));
  return to;
}

// A weighted sum of images.
class Sum {
 public:
  explicit Sum(const Pixels& like) : values_(like.row_bytes() * like.size.height) {}

  void add(const Pixels& pixels, float weight) {
    vectorized([&, weight, bytes = pixels.row_bytes()] {
      for (int y = 0; y < pixels.size.height; ++y) {
        const uint8_t* row = pixels.row(y);
        float* __restrict sums = &values_[y * bytes];
        for (size_t i = 0; i < bytes; ++i) sums[i] += weight * static_cast<float>(row[i]);
      }
    });
  }

  // `out` has no gaps between its rows.
  void truncate_to(const Pixels& out) const {
    vectorized([&] {
      std::ranges::transform(values_, out.data, [](float sum) {
        return static_cast<uint8_t>(std::min(static_cast<int>(sum), 255));
      });
    });
  }

 private:
  std::vector<float> values_;
};

class AugMix final : public Step {
 public:
  AugMix(StepPtr chain, int width, double alpha, Mixing mixing)
      : chain_(std::move(chain)), width_(width), alpha_(alpha), mixing_(mixing) {}

  bool draws() const override { return true; }

  void apply(Canvas& canvas, Random& random) const override {
    const std::vector<float> weights = dirichlet(alpha_, width_, random);
    const float share = dirichlet(alpha_, 2, random)[0];  // That of all the chains.
    const Pixels first = canvas.pixels();
    const auto fresh = [&] { return canvas.replace(first.size, first.channels); };
    std::array<Buffer, 2> memory;
    const Pixels original = copy_to(Pixels::allocate(memory[0], first.size, first.channels), first);
    const Pixels mixed = Pixels::allocate(memory[1], first.size, first.channels);
    const auto run_chain = [&] {
      copy_to(fresh(), original);
      const Geometry before = canvas.geometry();  // A mixture has no one place for a pixel.
      chain_->apply(canvas, random);
      canvas.geometry() = before;
      return canvas.pixels();
    };

    if (mixing_ == Mixing::kTimmBlended) {
      // Each blend dilutes those before it, so theirs are made that much stronger.
      copy_to(mixed, original);
      float so_far = 1 - share;
      for (const float weight : weights) {
        so_far += weight * share;
        blend_with(mixed, run_chain(), so_far > 0 ? weight * share / so_far : 0);
      }
      copy_to(fresh(), mixed);
      return;
    }
    Sum sum(original);
    if (mixing_ == Mixing::kTorchvision) {
      sum.add(original, 1 - share);
      for (const float weight : weights) sum.add(run_chain(), weight * share);
      return sum.truncate_to(fresh());
    }
    for (const float weight : weights) sum.add(run_chain(), weight);
    sum.truncate_to(mixed);
    blend_with(copy_to(fresh(), original), mixed, share);
  }

 private:
  StepPtr chain_;
  int width_;
  double alpha_;
  Mixing mixing_;
};

}  // namespace

StepPtr aug_mix(StepPtr chain, int width, double alpha, Mixing mixing) {
  return std::make_shared<AugMix>(std::move(chain), width, alpha, mixing);
}

}  // namespace pyshard::image::steps
