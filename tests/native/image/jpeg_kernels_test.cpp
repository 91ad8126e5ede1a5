#include <doctest/doctest.h>

#include <numeric>
#include <string>

#include "base/bytes.h"
#include "base/hash.h"
#include "image/kernels/kernels.h"

namespace pyshard::image {
namespace {

using Bytes = std::vector<uint8_t>;
using Values = std::vector<int16_t>;

// Nothing if the kernels refuse the blocks. The gaps between the pixels are part of the result.
Bytes transformed(const Kernels& kernels, const Values& values, const Values& quantisation,
                  int side) {
  const size_t count = values.size() / kBlockValues;
  const size_t step = side + 1;
  Bytes out(count * step * side, 0xa5);
  const bool accepted =
      kernels.inverse_dct({values.data(), kBlockValues, count, quantisation.data(), side,
                           out.data(), step, static_cast<ptrdiff_t>(count * step)});
  return accepted ? out : Bytes();
}

TEST_CASE("the inverse DCT equals the scalar reference, up to the largest values") {
  Random random(1);
  for (int round = 0; round < 1500; ++round) {
    Values quantisation(kBlockValues);
    for (int16_t& step : quantisation) step = 1 + random.below(round % 2 == 0 ? 1 : 30);
    Values values(kBlockValues * (1 + random.below(3)));
    const int share = 1 + random.below(kBlockSide);  // The rows that have all the magnitude.
    for (size_t i = 0; i < values.size(); ++i) {
      if (static_cast<int>(i % kBlockValues / 16 * 2 + i % 2) >= share) continue;
      const int most = kLargestColumn / share / quantisation[i % kBlockValues] >> round % 5;
      values[i] = (round % 3 == 0 ? most : random.below(most + 1)) * (2 * random.below(2) - 1);
    }
    const int side = 2 << random.below(3);
    const Bytes expected = transformed(scalar_kernels(), values, quantisation, side);
    REQUIRE(!expected.empty());
    for (const Kernels* kernels : available_kernels()) {
      INFO(std::string(kernels->name), " in round ", round);
      REQUIRE(transformed(*kernels, values, quantisation, side) == expected);
    }
  }
}

TEST_CASE("the inverse DCT refuses a column that is one too large, or overflows") {
  const Values ones(kBlockValues, 1);
  for (const Kernels* kernels : available_kernels()) {
    for (int place = 0; place < kBlockValues; ++place) {
      INFO(std::string(kernels->name), " at ", place);
      Values values(2 * kBlockValues);
      values[place] = -kLargestColumn;
      CHECK(!transformed(*kernels, values, ones, 8).empty());
      values[place ^ 17] = 1;
      CHECK(transformed(*kernels, values, ones, 8).empty());
      values[place] = values[place ^ 17] = INT16_MIN;
      CHECK(transformed(*kernels, values, ones, 4).empty());
    }
  }
}

TEST_CASE("unstuffing drops the zero after each 0xff, and stops at a marker or the end") {
  Random random(2);
  for (int round = 0; round < 3000; ++round) {
    Bytes plain(random.below(400));
    std::string stuffed;
    for (uint8_t& byte : plain) {
      byte = random.below(1 << round % 8) == 0 ? 0xff : random.below(3);
      stuffed += static_cast<char>(byte);
      if (byte == 0xff) stuffed += '\0';
    }
    const std::string tail =
        std::array<std::string, 3>{"", "\xff", "\xff\xd9" + stuffed}[round % 3];
    const std::string whole = stuffed + tail;
    const std::vector<char> exact(whole.begin(), whole.end());
    for (const Kernels* kernels : available_kernels()) {
      std::string_view rest(exact.data(), exact.size());
      Bytes out(plain.size() + 64);
      out.resize(kernels->unstuff(rest, out.data()) - out.data());
      REQUIRE(out == plain);
      REQUIRE(rest == tail);
    }
  }
}

TEST_CASE("colour conversion equals the scalar reference for every chroma") {
  Bytes y(256);
  Bytes cr(256);
  std::iota(cr.begin(), cr.end(), 0);
  for (int round = 0; round < 3 * 256; ++round) {
    // Three levels of luma, of which one is not clipped whatever chroma adds.
    for (size_t x = 0; x < y.size(); ++x) y[x] = std::array{0, 128, 255}[(x + round / 256) % 3];
    const Bytes cb(256, round % 256);
    Bytes expected(3 * 256);
    scalar_kernels().ycbcr_to_rgb(y.data(), cb.data(), cr.data(), 256, expected.data());
    for (const Kernels* kernels : available_kernels()) {
      Bytes actual(3 * 256);
      kernels->ycbcr_to_rgb(y.data(), cb.data(), cr.data(), 256, actual.data());
      REQUIRE(actual == expected);
    }
  }
}

TEST_CASE("smooth_to_rgb equals the triangle filter followed by colour conversion") {
  Random random(3);
  const auto noise = [&](size_t count) {
    Bytes bytes(count);
    for (uint8_t& byte : bytes) byte = random.below(4) == 0 ? 255 : random.below(256);
    return bytes;
  };
  for (int round = 0; round < 600; ++round) {
    const size_t count = 1 + round / 4;
    const size_t room = round_up(count, 32);
    const Bytes y = noise(room);
    std::array<Bytes, 4> rows;
    for (Bytes& row : rows) row = noise(room / 2 + 16);
    const ChromaRows chroma{
        {rows[0].data(), rows[1].data()},
        {rows[2].data(), rows[3].data()},
        round % 4 < 2 ? std::array<int16_t, 2>{8, 7} : std::array<int16_t, 2>{4, 8},
        round % 2 == 1};
    std::array<Bytes, 2> doubled;
    for (size_t c = 0; c < 2; ++c) {
      const auto column = [&](size_t i) { return 3 * chroma.near[c][i] + chroma.far[c][i]; };
      for (size_t x = round % 2; x < count + round % 2; ++x) {
        const int sum = 3 * column(x / 2 + 1) + column(x / 2 + x % 2 * 2) + chroma.biases[x % 2];
        doubled[c].push_back(sum >> 4);
      }
    }
    Bytes expected(3 * count);
    scalar_kernels().ycbcr_to_rgb(y.data(), doubled[0].data(), doubled[1].data(), count,
                                  expected.data());
    for (const Kernels* kernels : available_kernels()) {
      if (kernels->smooth_to_rgb == nullptr) continue;
      INFO(std::string(kernels->name), " in round ", round);
      Bytes actual(3 * room);
      kernels->smooth_to_rgb(y.data(), chroma, count, actual.data());
      actual.resize(3 * count);
      REQUIRE(actual == expected);
    }
  }
}

}  // namespace
}  // namespace pyshard::image
