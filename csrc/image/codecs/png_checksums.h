// The two checksums of a PNG: CRC-32 for each chunk, and Adler-32 for the inflated pixel data.
#pragma once

#include <cstdint>
#include <span>

namespace pyshard::image {

uint32_t crc32_of(std::span<const uint8_t> bytes);
uint32_t adler32_of(std::span<const uint8_t> bytes);

}  // namespace pyshard::image
