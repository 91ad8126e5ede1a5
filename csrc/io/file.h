#pragma once

#include <cstdint>
#include <string>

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
  int descriptor() const { return descriptor_; }
  // Takes a descriptor of at least `lowest` instead, if one is free.
  void move_descriptor_to(int lowest);

 private:
  std::string path_;
  int descriptor_;
  uint64_t size_ = 0;
};

}  // namespace pyshard::io
