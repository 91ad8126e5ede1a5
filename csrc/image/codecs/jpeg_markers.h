// What can be learnt about a JPEG from its markers, without decoding. Any bytes are safe.
#pragma once

#include <string_view>

namespace pyshard::image {

// The orientation in EXIF or, failing that, in XMP. It is 1 where they are absent or broken.
int jpeg_orientation(std::string_view jpeg);

// Whether an end marker follows in `scans`, the bytes from the first scan's data on.
bool has_end_marker(std::string_view scans);

// Cuts a long run of zeros off `scans`. Zeros are valid codes, so a file whose tail was never
// written would otherwise decode to the last row.
std::string_view without_unwritten_tail(std::string_view scans);

}  // namespace pyshard::image
