// Changes of how RGB pixels lie in memory. They touch nothing beyond the `count` pixels.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pyshard::image {

// From Pillow's four bytes a pixel.
void drop_padding(const uint8_t* padded, size_t count, uint8_t* rgb);
// The planes start `pitch` bytes apart.
void to_planes(const uint8_t* rgb, size_t count, uint8_t* planes, size_t pitch);

}  // namespace pyshard::image
