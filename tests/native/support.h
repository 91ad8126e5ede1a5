// Files, tars and indexes for tests.
#pragma once

#include <doctest/doctest.h>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "index/index.h"

namespace pyshard::test {

// A temporary folder, removed with all that it holds.
class Folder {
 public:
  Folder();
  ~Folder();
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  std::string path(const std::string& name) const { return path_ + "/" + name; }
  // Overwrites in place, and returns the path.
  std::string write(const std::string& name, std::string_view bytes) const;

 private:
  std::string path_;
};

// A file that fuzz/make_seeds.py wrote, and the names of all of one harness's.
std::string seed(const std::string& name);
std::vector<std::string> seed_names(const std::string& harness);

// A ustar header and its padded data.
std::string tar_member(const std::string& name, std::string_view data, char type = '0');
inline const std::string kTarEnd(1024, '\0');

std::string segment_of(const std::vector<std::string>& tars);
std::shared_ptr<const index::Index> index_of(const std::shared_ptr<const index::Segment>& segment);
std::shared_ptr<const index::Index> index_of(const std::vector<std::string>& tars);

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

}  // namespace pyshard::test
