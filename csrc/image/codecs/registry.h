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
std::unique_ptr<Decoder> open_image(std::string_view bytes, const DecodeOptions& options,
                                    std::string_view seek_table = {});

// The codecs in this build, with their libraries' versions.
std::map<std::string, std::string> codec_versions();

}  // namespace pyshard::image
