// An inflater for the zlib streams of PNG images, which can stop early. It accepts only what zlib
// accepts, and does not say why it refuses a stream.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace pyshard::image {

// The inflater may read this many bytes past its input, and write as many past its output.
constexpr size_t kInflateSlack = 320;

// Fills `out` with the start of the stream. False if that part is damaged, or if the stream is not
// longer than `out`.
bool inflate_start(std::span<const uint8_t> stream, std::span<uint8_t> out);

// False unless the stream fills `out` exactly, and has the right checksum.
bool inflate_all(std::span<const uint8_t> stream, std::span<uint8_t> out);

}  // namespace pyshard::image
