// The weights of a resize along one axis, equal to Pillow's or torch's to the last bit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace pyshard::image {

// The two nearest filters differ only on tensors.
enum class Interpolation : uint8_t {
  kNearest,
  kNearestExact,
  kBox,
  kBilinear,
  kHamming,
  kBicubic,
  kLanczos,
};

// Whose resize to equal. Pillow rounds and clips between its two passes, so their order shows in
// the result, and its releases choose that order differently.
enum class ResizeRule : uint8_t {
  kHorizontalFirst,  // Pillow before 12.2.
  kByAspect,         // 12.2 to 13: vertical first for a very tall image.
  kByShrinkage,      // From 13: vertical first where the height shrinks by much more.
  kTorchBytes,       // torch on uint8: horizontal first, with weights of 16 bits.
  kTorchFloats,      // torch by way of floats, which are rounded only at the end.
  kFloatTensor,      // torch on floats, which are neither rounded nor clipped.
};

// Stretches the input between `from` and `to` over `out_size` pixels, of which `count` are wanted,
// starting at `first`. Nothing outside [0, in_size) is read.
struct Axis {
  int in_size;
  float from;
  float to;
  int out_size;
  int first;
  int count;

  static Axis identity(int size) { return {size, 0, static_cast<float>(size), size, 0, size}; }
  bool only_crops() const { return from == 0 && to == static_cast<float>(out_size); }
};

// A weight has 22 fractional bits. It is also kept as high * 2^11 + low, for 16-bit multipliers.
inline constexpr int kWeightBits = 22;
inline constexpr int kLowBits = 11;

struct Filter {
  struct Taps {
    int first;  // Counted from `in_first`.
    int count;
    size_t weights;  // Where they start. Zeros follow them, up to `pitch`.
  };

  void compute(const Axis& axis, Interpolation interpolation, ResizeRule rule);

  std::vector<Taps> outputs;
  size_t pitch = 0;  // A multiple of 4.
  std::vector<int32_t> weights;
  std::vector<int16_t> high;
  std::vector<int16_t> low;
  // The inputs that are read.
  int in_first = 0;
  int in_count = 0;
};

}  // namespace pyshard::image
