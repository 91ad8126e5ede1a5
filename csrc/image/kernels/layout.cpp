// Compilers vectorise the plain loops well for NEON, which has loads of three and four channels.
// On x86-64 they need shuffles, which do all but the last few pixels.
#include "image/kernels/layout.h"

#include "image/kernels/kernels.h"

#ifdef __x86_64__
#include "image/kernels/avx2.h"
#endif

namespace pyshard::image {
namespace {

#ifdef __x86_64__
bool has_shuffles() { return &kernels() != &scalar_kernels(); }

AVX2 __m128i shuffled(const uint8_t* from, __m128i order) {
  return _mm_shuffle_epi8(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)), order);
}

AVX2 void put(uint8_t* to, __m128i bytes) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), bytes);
}

// These return how many pixels they have done.
AVX2 size_t drop_padding_mostly(const uint8_t* padded, size_t count, uint8_t* rgb) {
  const __m128i order = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
  size_t x = 0;
  for (; x + 6 <= count; x += 4) put(rgb + 3 * x, shuffled(padded + 4 * x, order));
  return x;
}

AVX2 size_t to_planes_mostly(const uint8_t* rgb, size_t count, uint8_t* planes, size_t pitch) {
  const __m128i order = _mm_setr_epi8(0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11, -1, -1, -1, -1);
  size_t x = 0;
  for (; x + 18 <= count; x += 16) {
    // Each has four reds, four greens and four blues.
    const __m128i a = shuffled(rgb + 3 * x, order);
    const __m128i b = shuffled(rgb + 3 * x + 12, order);
    const __m128i c = shuffled(rgb + 3 * x + 24, order);
    const __m128i d = shuffled(rgb + 3 * x + 36, order);
    const __m128i first = _mm_unpacklo_epi32(a, b);
    const __m128i second = _mm_unpacklo_epi32(c, d);
    put(planes + x, _mm_unpacklo_epi64(first, second));
    put(planes + pitch + x, _mm_unpackhi_epi64(first, second));
    put(planes + 2 * pitch + x,
        _mm_unpacklo_epi64(_mm_unpackhi_epi32(a, b), _mm_unpackhi_epi32(c, d)));
  }
  return x;
}
#endif

}  // namespace

void drop_padding(const uint8_t* __restrict padded, size_t count, uint8_t* __restrict rgb) {
  size_t done = 0;
#ifdef __x86_64__
  if (has_shuffles()) done = drop_padding_mostly(padded, count, rgb);
#endif
  for (size_t x = done; x < count; ++x) {
    for (size_t c = 0; c < 3; ++c) rgb[3 * x + c] = padded[4 * x + c];
  }
}

void to_planes(const uint8_t* __restrict rgb, size_t count, uint8_t* __restrict planes,
               size_t pitch) {
  size_t done = 0;
#ifdef __x86_64__
  if (has_shuffles()) done = to_planes_mostly(rgb, count, planes, pitch);
#endif
  for (size_t x = done; x < count; ++x) {
    for (size_t c = 0; c < 3; ++c) planes[c * pitch + x] = rgb[3 * x + c];
  }
}

}  // namespace pyshard::image
