// The way into the codecs. It knows them all, and none of them knows it.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "image/codecs/fast_jpeg.h"
#include "image/core/decoder.h"

namespace pyshard::image {

// Tells the format by content. Null where the image is for Pillow. Throws DataError.
// The decoder may still throw NeedsPillow.
std::unique_ptr<Decoder> open_image(std::string_view bytes, const DecodeOptions& options,
                                    std::string_view seek_table = {});

// How often this process has called `open_image` for a JPEG.
uint64_t jpegs_opened();

// The formats for which this build has a library, with its version.
std::map<std::string, std::string> codec_versions();

}  // namespace pyshard::image
