// Finds the damage in a JPEG that jpeg.cpp finds with libjpeg, without making pixels.
//
// Note [JPEG without libjpeg]
// A build without libjpeg leaves to Pillow the JPEGs that the fast path cannot decode. Pillow
// ignores libjpeg's warnings, so it would make up the pixels of a damaged file, and it rejects a
// whole file that lacks its end marker. The rules for damaged files must not depend on the build.
// So the decoder of `open_checked_jpeg` stands in for libjpeg's: its `decode` reads the same
// Huffman codes, and throws DataError for the same damage. Otherwise it throws NeedsPillow, and
// Python gives Pillow the stream from `jpeg_for_pillow`.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "image/core/decoder.h"

namespace pyshard::image {

// Null for a lossless or hierarchical JPEG, which is Pillow's in every build. Throws DataError.
std::unique_ptr<Decoder> open_checked_jpeg(std::string_view bytes, const DecodeOptions& options);

struct PillowJpeg {
  std::string stream;  // It has an end marker right after its last scan.
  Size size;
  int components;
  int orientation;
};

// For a file whose decoder has thrown NeedsPillow. Nothing where `open_checked_jpeg` gives null.
std::optional<PillowJpeg> jpeg_for_pillow(std::string_view bytes, const DecodeOptions& options);

}  // namespace pyshard::image
