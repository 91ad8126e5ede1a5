#pragma once

#include <cstdint>
#include <span>

namespace pyshard::io {

// Bytes that can be read at any offset, from any thread.
class Source {
 public:
  virtual ~Source() = default;

  virtual uint64_t size() const = 0;
  // Fills all of `out`, or throws IoError.
  virtual void read(uint64_t offset, std::span<char> out) const = 0;
};

}  // namespace pyshard::io
