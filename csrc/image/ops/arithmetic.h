#pragma once

#include <cstdint>
#include <type_traits>

namespace pyshard::image {

// Whose rounding an operation follows: Pillow's, or that of torchvision's first or second API on a
// uint8 tensor. They differ by a level or so, and by more once a threshold has come after.
enum class Arithmetic : uint8_t { kPillow, kTorchV1, kTorchV2 };

template <Arithmetic kArithmetic>
using Constant = std::integral_constant<Arithmetic, kArithmetic>;

// Calls `call` with the arithmetic as a constant, so that no loop has to ask for it.
template <typename Call>
void with_constant(Arithmetic arithmetic, Call call) {
  using enum Arithmetic;
  if (arithmetic == kPillow) return call(Constant<kPillow>());
  if (arithmetic == kTorchV1) return call(Constant<kTorchV1>());
  call(Constant<kTorchV2>());
}

}  // namespace pyshard::image
