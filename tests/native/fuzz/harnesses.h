// Each harness gives any bytes to one parser. A clean refusal is a pass; a broken promise throws.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace pyshard::fuzz {

void check_tar(std::string_view input);
void check_index(std::string_view input);
void check_image(std::string_view input);
void check_jpeg(std::string_view input);
void check_inflate(std::string_view input);
void check_seek(std::string_view input);
void check_exif(std::string_view input);
void check_header(std::string_view input);

inline void expect(bool kept, const char* promise) {
  if (!kept) throw std::logic_error(std::string("broken promise: ") + promise);
}

}  // namespace pyshard::fuzz
