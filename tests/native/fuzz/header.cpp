#include <vector>

#include "fuzz/harnesses.h"
#include "image/codecs/headers.h"

namespace pyshard::fuzz {

void check_header(std::string_view input) {
  for (const bool upright : {false, true}) {
    const auto whole = image::size_in_header(input, true, upright);
    expect(!whole || (whole->height > 0 && whole->width > 0), "a size is positive");
    const std::string_view half = input.substr(0, input.size() / 2);
    const std::vector<char> head(half.begin(), half.end());
    const auto early = image::size_in_header({head.data(), head.size()}, false, upright);
    expect(!early || early == whole, "more bytes do not change a size");
  }
}

}  // namespace pyshard::fuzz
