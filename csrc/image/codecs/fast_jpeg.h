// What the JPEG fast path offers besides a decoder.
#pragma once

#include <string>
#include <string_view>

namespace pyshard::image {

// What lets a decoder go straight to a crop. Empty for bytes that can't have one.
std::string make_seek_table(std::string_view bytes);
// False if PYSHARD_FAST_JPEG=0, or the CPU has no SIMD kernels. Throws std::invalid_argument.
bool fast_jpeg_enabled();

}  // namespace pyshard::image
