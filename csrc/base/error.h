#pragma once

#include <cerrno>
#include <cstddef>
#include <new>
#include <stdexcept>
#include <string>
#include <utility>

namespace pyshard {

// Bytes that were read correctly but make no sense: a bad image, header or index.
class DataError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An image that Python must decode with Pillow after all. See Note [JPEG without libjpeg].
class NeedsPillow : public DataError {
 public:
  NeedsPillow() : DataError("this build needs Pillow for this kind of JPEG") {}
};

// A file that cannot be read, or that is no longer the file that was indexed.
class IoError : public std::runtime_error {
 public:
  IoError(std::string path, const std::string& cause, int code = 0, std::string key = {})
      : std::runtime_error(cause), path(std::move(path)), key(std::move(key)), code(code) {}

  // A network file system, a server or a process short of descriptors can recover from it.
  bool is_transient() const {
    return code == EIO || code == ESTALE || code == EAGAIN || code == ETIMEDOUT || code == EMFILE ||
           code == ENFILE;
  }

  std::string path;
  std::string key;  // Empty unless a sample was being read.
  int code;         // errno, or 0.
};

// A refused allocation whose size is known.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(size_t bytes)
      : text_("out of memory when asking for " + std::to_string(bytes) + " bytes") {}
  const char* what() const noexcept override { return text_.what(); }

 private:
  std::runtime_error text_;  // Unlike a string, it can be copied without throwing.
};

// Unwinds long work whose result is no longer wanted.
class Cancelled : public std::exception {};

}  // namespace pyshard
