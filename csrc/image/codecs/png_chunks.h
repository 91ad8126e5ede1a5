// The chunks of a PNG from its first IDAT on, which is where `chunks` starts.
#pragma once

#include <span>
#include <string_view>

#include "base/bytes.h"

namespace pyshard::image {

// True if the IDAT chunks are adjacent, an IEND follows, and all CRCs before that are right.
bool png_chunks_are_intact(std::string_view chunks);

// Takes a whole file. Throws DataError if its header or its pixel data is cut or has a wrong CRC.
// A build without libpng needs this, because Pillow does not check the CRCs of the pixel data.
void check_png_crcs(std::string_view file);

// Copies the pixel data into `buffer`, followed by `padding` zeros that are not in the result.
std::span<const uint8_t> join_png_data(std::string_view chunks, size_t padding, Buffer& buffer);

}  // namespace pyshard::image
