#include <algorithm>
#include <vector>

#include "fuzz/harnesses.h"
#include "image/codecs/jpeg_markers.h"

namespace pyshard::fuzz {
namespace {

using namespace std::string_view_literals;

// As the body of the last segment, so that a read past the body is a read past the memory.
int orientation_of_segment(std::string_view signature, std::string_view body) {
  body = body.substr(0, 60000);
  const size_t length = 2 + signature.size() + body.size();
  std::string jpeg = "\xff\xd8\xff\xe1";
  jpeg += {static_cast<char>(length >> 8), static_cast<char>(length)};
  jpeg.append(signature).append(body);
  const std::vector<char> exact(jpeg.begin(), jpeg.end());
  return image::jpeg_orientation({exact.data(), exact.size()});
}

}  // namespace

void check_exif(std::string_view input) {
  for (const int orientation :
       {image::jpeg_orientation(input), orientation_of_segment("Exif\0\0"sv, input),
        orientation_of_segment("http://ns.adobe.com/xap/1.0/\0"sv, input)}) {
    expect(orientation >= 1 && orientation <= 8, "an orientation is from 1 to 8");
  }
  const auto is_end = [](char a, char b) { return a == '\xff' && b == '\xd9'; };
  expect(image::has_end_marker(input) ==
             (std::adjacent_find(input.begin(), input.end(), is_end) != input.end()),
         "an end marker is found wherever it is");
}

}  // namespace pyshard::fuzz
