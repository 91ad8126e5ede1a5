#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace pyshard {

// Bytes that were read correctly but make no sense: a bad image, header or index.
class DataError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A file that cannot be read, or that is no longer the file that was indexed.
class IoError : public std::runtime_error {
 public:
  IoError(std::string path, const std::string& cause, int code = 0, std::string key = {})
      : std::runtime_error(cause), path(std::move(path)), key(std::move(key)), code(code) {}

  std::string path;
  std::string key;  // Empty unless a sample was being read.
  int code;         // errno, or 0.
};

// Unwinds long work whose result is no longer wanted.
class Cancelled : public std::exception {};

}  // namespace pyshard
