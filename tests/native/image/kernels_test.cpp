#include "image/kernels/kernels.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <string>

#include "base/hash.h"
#include "image/kernels/layout.h"
#include "image/ops/resampler.h"

namespace pyshard::image {
namespace {

using Bytes = std::vector<uint8_t>;

// Black and white alone make the filters with negative lobes overshoot.
Bytes noise(size_t size, Random& random) {
  const bool extreme = random.below(2) == 0;
  Bytes bytes(size);
  for (uint8_t& byte : bytes) byte = extreme ? 255 * random.below(2) : random.below(256);
  return bytes;
}

// Buffers hold just what the contract allows, so AddressSanitizer sees an overrun, and the gaps
// between rows are compared too.
template <typename Run>
void check_against_scalar(size_t out_bytes, Run run) {
  Bytes expected(out_bytes, 0xa5);
  run(scalar_kernels(), expected.data());
  for (const Kernels* kernel : available_kernels()) {
    if (kernel == &scalar_kernels()) continue;
    INFO(std::string(kernel->name));
    Bytes actual(out_bytes, 0xa5);
    run(*kernel, actual.data());
    REQUIRE(actual == expected);
  }
}

TEST_CASE("this CPU family's kernels are among those tested") {
#if defined(__x86_64__)
  CHECK(std::ranges::count(available_kernels(), avx2_kernels()) == 1);
#ifdef PYSHARD_TESTS_AVX512
  CHECK(std::string(available_kernels().front()->name) == "avx512");
#endif
#elif defined(__aarch64__)
  CHECK(std::string(available_kernels().front()->name) == "neon");
#endif
  CHECK(available_kernels().back() == &scalar_kernels());
}

TEST_CASE("convolve equals the scalar reference") {
  Random random(1);
  for (int round = 0; round < 1200; ++round) {
    CAPTURE(round);
    const int in_size = 1 + random.below(round % 5 == 0 ? 400 : 40);
    const int out_size = 1 + random.below(40);
    const int first = random.below(out_size);
    Filter filter;
    filter.compute({in_size, 0, static_cast<float>(in_size), out_size, first, out_size - first},
                   static_cast<Interpolation>(round % 7), static_cast<ResizeRule>(random.below(5)));
    const size_t bytes = 1 + random.below(100);
    const size_t padded = round_up(bytes, kStrip);
    const size_t in_stride = bytes + random.below(9);
    const size_t out_stride = padded + random.below(9);
    const Bytes in = noise((filter.in_count - 1) * in_stride + padded, random);
    check_against_scalar(
        (filter.outputs.size() - 1) * out_stride + padded, [&](const Kernels& k, uint8_t* out) {
          k.convolve(in.data(), in_stride, filter, filter.outputs, bytes, out, out_stride);
        });
  }
}

TEST_CASE("convolve equals the scalar reference with tens of thousands of taps") {
  constexpr int kInputs = 50'000;
  Random random(7);
  for (int interpolation = 0; interpolation < 7; ++interpolation) {
    CAPTURE(interpolation);
    Filter filter;
    filter.compute({kInputs, 0, kInputs, 2, 0, 2}, static_cast<Interpolation>(interpolation),
                   ResizeRule::kHorizontalFirst);
    const Bytes in = noise(size_t{kStrip} * filter.in_count, random);
    check_against_scalar(size_t{2} * kStrip, [&](const Kernels& k, uint8_t* out) {
      k.convolve(in.data(), kStrip, filter, filter.outputs, kStrip, out, kStrip);
    });
  }
}

TEST_CASE("convolve_across equals the scalar reference on each row") {
  Random random(6);
  for (const Kernels* kernel : available_kernels()) {
    if (kernel->convolve_across == nullptr) continue;
    int taken = 0;
    for (int round = 0; round < 700; ++round) {
      CAPTURE(round);
      const int in_size = 1 + random.below(round % 5 == 0 ? 400 : 90);
      const int out_size = 1 + random.below(70);
      const int first = random.below(out_size);
      Filter filter;
      filter.compute({in_size, 0, static_cast<float>(in_size), out_size, first, out_size - first},
                     static_cast<Interpolation>(round % 7),
                     static_cast<ResizeRule>(random.below(5)));
      if (random.below(2) == 0) std::ranges::reverse(filter.outputs);  // A flip.
      const int channels = round % 3 == 0 ? 1 : 3;
      const int height = round % 50 == 0 ? 70 : 1 + random.below(3);
      const size_t width = filter.outputs.size();
      const size_t room = round_up(width, kTile);
      const size_t pitch = round % 3 == 1 ? room : 0;
      const ptrdiff_t stride = filter.in_count * channels;
      Bytes in = noise(height * stride + Buffer::kSlack, random);
      Bytes out(height * room * channels);
      const Pixels pixels{in.data(), {height, filter.in_count}, channels, stride};
      if (!kernel->convolve_across(pixels, filter, out.data(), room * channels, pitch)) continue;
      ++taken;
      Bytes expected(width * kStrip);
      for (int y = 0; y < height; ++y) {  // To the vertical pass, a pixel is a row.
        scalar_kernels().convolve(pixels.row(y), channels, filter, filter.outputs, channels,
                                  expected.data(), kStrip);
        for (size_t i = 0; i < width * channels; ++i) {
          const size_t x = i / channels, c = i % channels;
          REQUIRE(out[y * room * channels + (pitch != 0 ? c * pitch + x : i)] ==
                  expected[x * kStrip + c]);
        }
      }
    }
    CHECK(taken > 300);
  }
}

Axis draw_axis(Random& random) {
  const int in_size = 1 + random.below(random.below(8) == 0 ? 300 : 90);
  const int out_size = random.below(8) == 0 ? in_size : 1 + random.below(90);
  const int first = random.below(2) == 0 ? 0 : random.below(out_size);
  return {in_size, 0, static_cast<float>(in_size), out_size, first, out_size - first};
}

TEST_CASE("resizing in strips equals resizing the whole image") {
  Random random(8);
  for (const Kernels* kernel : available_kernels()) {
    if (kernel->planar == nullptr && kernel->convolve_across == nullptr) continue;
    StripResampler strips(*kernel);
    Resampler whole;
    int taken = 0;
    for (int round = 0; round < 1000; ++round) {
      CAPTURE(round);
      const Resampling how{draw_axis(random),
                           draw_axis(random),
                           static_cast<Interpolation>(round % 7),
                           round % 2 == 0 ? ResizeRule::kHorizontalFirst : ResizeRule::kTorchBytes,
                           random.below(2) == 0,
                           random.below(2) == 0};
      const Size size = whole.prepare(how).size();
      Bytes rgb = noise(3 * size.area() + Buffer::kSlack, random);
      const Pixels part{rgb.data(), size, 3, 3 * size.width};
      const Format format{.channels_last = random.below(2) == 0};
      Bytes expected(3 * how.size().area());
      whole.run(part, Output(format, how.size(), 3, expected.data()));

      Filter vertical;
      Filter horizontal;
      vertical.compute(how.vertical, how.interpolation, how.rule);
      horizontal.compute(how.horizontal, how.interpolation, how.rule);
      if (how.turn_over) std::ranges::reverse(vertical.outputs);
      if (how.flip) std::ranges::reverse(horizontal.outputs);
      Bytes actual(expected.size());
      const Output output(format, how.size(), 3, actual.data());
      if (!strips.start(vertical, horizontal, output)) continue;
      ++taken;
      for (int y = 0; y < size.height; ++y) {
        const RgbRow row = strips.next_row();
        if (row.pitch == 0) {
          std::copy_n(part.row(y), part.row_bytes(), row.red);
        } else {
          to_planes(part.row(y), size.width, row.red, row.pitch);
        }
      }
      strips.finish();
      REQUIRE(actual == expected);
    }
    CHECK(taken > 500);
  }
}

TEST_CASE("the transposes equal the scalar reference") {
  Random random(2);
  for (size_t count = 1; count <= 100; ++count) {
    CAPTURE(count);
    const size_t padded = round_up(count, kTile);
    std::array<Bytes, kStrip> storage;
    std::array<const uint8_t*, kStrip> rows{};
    for (int y = 0; y < kStrip; ++y) rows[y] = (storage[y] = noise(padded, random)).data();
    check_against_scalar(padded * kStrip,
                         [&](const Kernels& k, uint8_t* out) { k.to_columns(rows, count, out); });

    const size_t in_stride = kStrip + random.below(70);
    const size_t out_stride = padded + random.below(9);
    const Bytes in = noise((padded - 1) * in_stride + kStrip, random);
    check_against_scalar((kStrip - 1) * out_stride + padded, [&](const Kernels& k, uint8_t* out) {
      k.to_rows(in.data(), in_stride, count, out, out_stride);
    });
  }
}

TEST_CASE("changes of layout keep every level") {
  Random random(5);
  for (size_t count = 1; count <= 70; ++count) {
    CAPTURE(count);
    const Bytes rgb = noise(3 * count, random);
    Bytes padded(4 * count);
    Bytes planes(3 * count);
    Bytes again(3 * count);
    for (size_t i = 0; i < rgb.size(); ++i) padded[i / 3 * 4 + i % 3] = rgb[i];
    drop_padding(padded.data(), count, again.data());
    to_planes(rgb.data(), count, planes.data(), count);
    REQUIRE(again == rgb);
    for (size_t i = 0; i < rgb.size(); ++i) {
      REQUIRE(planes[i % 3 * count + i / 3] == rgb[i]);
    }
  }
}

// From below float16's subnormals to above its largest number, with short fractions, so that ties
// are common.
Affine draw_affine(Random& random) {
  Affine affine{};
  for (size_t i = 0; i < 3; ++i) {
    const int exponent = random.below(50) - 40;
    affine.scale[i] =
        std::ldexp(random.below(2) == 0 ? random.below(64) : random.uniform(-64, 64), exponent);
    affine.bias[i] = std::ldexp(random.below(4096) - 2048, exponent);
  }
  for (size_t i = 3; i < Affine::kPeriod; ++i) {
    affine.scale[i] = affine.scale[i - 3];
    affine.bias[i] = affine.bias[i - 3];
  }
  return affine;
}

TEST_CASE("to_float equals the scalar reference") {
  Random random(3);
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBfloat16}) {
    for (size_t count = 1; count <= 300; ++count) {
      CAPTURE(count);
      const Affine affine = draw_affine(random);
      const Bytes in = noise(count, random);
      const size_t size = count * bytes_of(dtype);
      check_against_scalar(size, [&](const Kernels& k, uint8_t* out) {
        k.to_float(in.data(), count, affine, dtype, out);
      });
      // Whole cache lines are stored in another way.
      check_against_scalar(size, [&](const Kernels& k, uint8_t* out) {
        alignas(64) std::array<uint8_t, 1200> aligned{};
        k.to_float(in.data(), count, affine, dtype, aligned.data());
        std::copy_n(aligned.data(), size, out);
      });
    }
  }
}

// A format of 16 bits, by its definition.
struct ShortFloat {
  Dtype dtype;
  int fraction_bits;
  int bias;

  // Infinity's code gives the next power of two, which is how rounding treats it.
  double magnitude(int code) const {
    const int exponent = code >> fraction_bits;
    const int fraction = code % (1 << fraction_bits) + (exponent > 0 ? 1 << fraction_bits : 0);
    return std::ldexp(fraction, std::max(exponent, 1) - bias - fraction_bits);
  }

  int nearest(float value) const {
    int low = 0;
    int high = (2 * bias + 1) << fraction_bits;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (magnitude(middle) <= std::abs(value) ? low : high) = middle;
    }
    const double beyond_half = std::abs(value) - (magnitude(low) + magnitude(high)) / 2;
    const int code = beyond_half > 0 || (beyond_half == 0 && high % 2 == 0) ? high : low;
    return code | (std::signbit(value) ? 0x8000 : 0);
  }
};

TEST_CASE("the scalar reference rounds to the nearest short float, and ties to even") {
  Random random(4);
  for (const ShortFloat format :
       {ShortFloat{Dtype::kFloat16, 10, 15}, ShortFloat{Dtype::kBfloat16, 7, 127}}) {
    for (int round = 0; round < 200; ++round) {
      const Affine affine = draw_affine(random);
      const Bytes in = noise(240, random);
      std::vector<uint16_t> out(in.size());
      scalar_kernels().to_float(in.data(), in.size(), affine, format.dtype, out.data());
      for (size_t i = 0; i < in.size(); ++i) {
        const size_t phase = i % Affine::kPeriod;
        REQUIRE(out[i] == format.nearest(in[i] * affine.scale[phase] + affine.bias[phase]));
      }
    }
  }
}

}  // namespace
}  // namespace pyshard::image
