#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace pyshard::io {

// A whole file in memory, shared between processes. It holds no descriptor.
//
// Note [Mapped bytes]: anyone may shrink or rewrite the file, as `cp` does. To touch a byte that
// is gone raises SIGBUS. So views of a mapping are only ever read with `copy_mapped`, and the copy
// is what gets checked and parsed.
class Mapping {
 public:
  explicit Mapping(const std::string& path);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::string_view bytes() const { return {static_cast<const char*>(address_), size_}; }

 private:
  void* address_ = nullptr;
  size_t size_ = 0;
};

// `first` and then `second`, which may be mapped. Throws DataError if their bytes are gone.
std::string copy_mapped(std::string_view first, std::string_view second = {});

// Asks the system to start reading mapped bytes. It is only a hint.
void will_need(std::string_view bytes);

}  // namespace pyshard::io
