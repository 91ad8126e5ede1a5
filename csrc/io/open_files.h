#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "io/file.h"

namespace pyshard::io {

// One owner's part of the process's open files, which form a single LRU within a quarter of the
// descriptor limit. Any thread may call it, also after fork.
class OpenFiles {
 public:
  OpenFiles() = default;
  ~OpenFiles();
  OpenFiles(const OpenFiles&) = delete;
  OpenFiles& operator=(const OpenFiles&) = delete;

  // The file that this owner calls `number`. It stays open for as long as the caller holds it.
  std::shared_ptr<const File> get(size_t number, const std::string& path) const;
  // Closes all of this owner's files, so that `get` opens them anew.
  void close() const;
};

}  // namespace pyshard::io
