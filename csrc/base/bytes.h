#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <string_view>

#include "base/error.h"

namespace pyshard {

static_assert(std::endian::native == std::endian::little, "stored formats are little-endian");

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline const uint8_t* unsigned_data(std::string_view bytes) {
  return reinterpret_cast<const uint8_t*>(bytes.data());
}

constexpr size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

constexpr int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

// Reusable, uninitialised, aligned memory. Kernels may run `kSlack` bytes past its end.
class Buffer {
 public:
  static constexpr size_t kSlack = 128;

  // Makes room for `bytes`. The old contents are lost.
  uint8_t* reserve(size_t bytes) {
    if (kExact || !data_ || bytes > capacity_) {
      data_.reset();
      // Few distinct sizes, so that the heap does not fragment as images come and go.
      capacity_ = kExact || bytes > kKeptBytes ? bytes : std::bit_ceil(bytes);
      data_.reset(
          static_cast<uint8_t*>(::operator new(capacity_ + kSlack, kAlignment, std::nothrow)));
      if (!data_) throw OutOfMemory(capacity_);
    }
    return data_.get();
  }

  char* reserve_chars(size_t bytes) { return reinterpret_cast<char*>(reserve(bytes)); }
  uint8_t* data() const { return data_.get(); }

  // Frees the memory if one unusually large sample made it grow.
  void trim() {
    if (capacity_ > kKeptBytes) data_.reset();
  }

 private:
#ifdef PYSHARD_EXACT_BUFFERS  // For tests: reused memory would hide overruns from sanitizers.
  static constexpr bool kExact = true;
#else
  static constexpr bool kExact = false;
#endif
  static constexpr size_t kKeptBytes = size_t{16} << 20;
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(uint8_t* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<uint8_t, Free> data_;
  size_t capacity_ = 0;
};

}  // namespace pyshard
