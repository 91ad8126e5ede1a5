#include <algorithm>
#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "base/error.h"
#include "image/kernels/vectorize.h"
#include "image/steps/steps.h"

namespace pyshard::image::steps {
namespace {

// The weights from the centre outwards, without those that cannot move a level by a hundredth.
std::vector<float> half_kernel(int size, double sigma) {
  std::vector<double> exact;
  for (int x = 0; x <= size / 2; ++x) exact.push_back(std::exp(-0.5 * (x / sigma) * (x / sigma)));
  const double sum = 2 * std::accumulate(exact.begin(), exact.end(), 0.0) - exact[0];
  for (double left_out = 0; exact.size() > 1; exact.pop_back()) {
    left_out += 2 * exact.back() / sum;
    if (left_out * 255 > 0.01) break;
  }
  std::vector<float> weights;
  weights.reserve(exact.size());
  for (const double weight : exact) weights.push_back(static_cast<float>(weight / sum));
  return weights;
}

int reflect(int i, int size) { return i < 0 ? -i : (i < size ? i : 2 * (size - 1) - i); }

// sums[i] = the weighted sum of at(-k)[i] to at(k)[i].
template <typename At>
inline void accumulate(const std::vector<float>& weights, At at, size_t count,
                       float* __restrict sums) {
  const auto* centre = at(0);
  const float first = weights[0];
  for (size_t i = 0; i < count; ++i) sums[i] = first * static_cast<float>(centre[i]);
  for (int k = 1; k < std::ssize(weights); ++k) {
    const auto* before = at(-k);
    const auto* after = at(k);
    const float weight = weights[k];
    for (size_t i = 0; i < count; ++i) sums[i] += weight * static_cast<float>(before[i] + after[i]);
  }
}

void blur(const Pixels& in, const std::vector<float>& down, const std::vector<float>& across,
          const Pixels& out) {
  const size_t count = in.row_bytes();
  const ptrdiff_t channels = in.channels;
  const int reach = static_cast<int>(across.size()) - 1;
  std::vector<float> padded(count + 2 * channels * reach);
  std::vector<float> sums(count);
  const auto column = [&](int x) { return padded.data() + (reach + x) * channels; };
  vectorized([&] {
    for (int y = 0; y < in.size.height; ++y) {
      accumulate(
          down, [&](int k) { return in.row(reflect(y + k, in.size.height)); }, count, column(0));
      for (int k = 1; k <= reach; ++k) {
        std::copy_n(column(k), channels, column(-k));
        std::copy_n(column(in.size.width - 1 - k), channels, column(in.size.width - 1 + k));
      }
      accumulate(across, column, count, sums.data());
      std::transform(sums.begin(), sums.end(), out.row(y), [](float sum) {
        return static_cast<uint8_t>(static_cast<int>(std::nearbyint(sum)));
      });
    }
  });
}

class GaussianBlur final : public Step {
 public:
  GaussianBlur(Size kernel, Range sigma) : kernel_(kernel), sigma_(sigma) {}

  bool draws() const override { return true; }

  void apply(Canvas& canvas, Random& random) const override {
    const auto [height, width] = canvas.size();
    if (kernel_.height / 2 >= height || kernel_.width / 2 >= width) {
      throw DataError("GaussianBlur's kernel_size is over twice the image's " +
                      std::to_string(width) + "x" + std::to_string(height) + " pixels");
    }
    const double sigma = random.uniform(sigma_[0], sigma_[1]);
    const Pixels in = canvas.pixels();
    blur(in, half_kernel(kernel_.height, sigma), half_kernel(kernel_.width, sigma),
         canvas.replace(in.size, in.channels));
  }

 private:
  Size kernel_;
  Range sigma_;
};

}  // namespace

StepPtr gaussian_blur(Size kernel, Range sigma) {
  return std::make_shared<GaussianBlur>(kernel, sigma);
}

}  // namespace pyshard::image::steps
