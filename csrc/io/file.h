#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "io/source.h"

namespace pyshard::io {

// What tells one version of a file from another. Times are in nanoseconds.
struct Stamp {
  uint64_t size = 0;
  int64_t modified = 0;
  int64_t changed = 0;

  bool operator==(const Stamp&) const = default;
};

// An open regular file. It is read with pread: a mapped file that shrinks raises SIGBUS.
class File final : public Source {
 public:
  explicit File(std::string path);
  ~File() override;
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  uint64_t size() const override { return size_; }
  void read(uint64_t offset, std::span<char> out) const override;
  // Asks the file system anew.
  Stamp stamp() const;

 private:
  friend class Mapping;

  std::string path_;
  int descriptor_;
  uint64_t size_ = 0;
};

// A whole file in memory, shared between processes. Only for files that are never rewritten in
// place. It holds no descriptor.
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

// Asks the system to start reading mapped bytes. It is only a hint.
void will_need(std::string_view bytes);

}  // namespace pyshard::io
