// Lists a tar's members from its headers alone.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

#include "io/source.h"

namespace pyshard::tar {

// Where a member's bytes lie. Its header is the block just before `offset`.
struct Extent {
  uint64_t offset = 0;
  uint64_t size = 0;
  uint32_t tag = 0;  // header_tag() of that block.
};

struct Member {
  enum class Kind : uint8_t { kFile, kHardLink, kSymbolicLink, kSparse, kCut };

  Kind kind;
  std::string name;
  std::string link;
  Extent extent;
};

struct Listing {
  std::vector<Member> members;  // In archive order, without directories and devices.
  std::string damage;           // Why the listing stopped early, with the offset; or empty.
  bool has_end_marker = false;
  bool concatenated = false;  // Members follow an end marker.
};

// Lets another thread follow and stop a scan.
struct ScanControl {
  std::atomic<uint64_t> bytes_done = 0;
  std::atomic<bool> cancelled = false;
};

// Reads on through end markers, so concatenated tars are one. Throws IoError and Cancelled.
Listing list_members(const io::Source& source, ScanControl& control);

}  // namespace pyshard::tar
