// Splits a tar into its files while it arrives, for sources that cannot seek.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "tar/header.h"

namespace pyshard::tar {

// Like Python's tarfile, it reports only regular files and stops at the first end marker.
class StreamParser {
 public:
  // Both views last only for the call.
  using OnFile = std::function<void(std::string_view name, std::string_view data)>;

  // Calls `on_file` for each file that ends within `chunk`. Throws DataError, and must not be used
  // after that.
  void feed(std::string_view chunk, const OnFile& on_file);
  // Call it at the end of the input. Throws DataError if that is inside a header or a member.
  void finish() const;
  bool has_ended() const { return has_ended_; }

 private:
  void read_header(std::string_view block);
  void read_content(std::string_view content, const OnFile& on_file);
  [[noreturn]] void fail(std::string_view cause) const;

  // The parser waits for `wanted_` bytes, which are a header or else the content after a header.
  uint64_t wanted_ = kBlockBytes;
  bool wants_header_ = true;
  std::string partial_;  // The first part of those bytes, if they span several chunks.
  uint64_t padding_ = 0;
  uint64_t offset_ = 0;  // Where the wanted bytes begin.
  char type_ = 0;
  std::string name_;
  Overrides global_;
  Overrides next_;
  bool has_ended_ = false;
};

}  // namespace pyshard::tar
