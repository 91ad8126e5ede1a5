#include "support.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "engine/scan_job.h"
#include "io/mapping.h"

namespace pyshard::test {

namespace fs = std::filesystem;

Folder::Folder() : path_(fs::temp_directory_path() / "pyshard-XXXXXX") {
  REQUIRE(mkdtemp(path_.data()) != nullptr);
}

Folder::~Folder() { fs::remove_all(path_); }

std::string Folder::write(const std::string& name, std::string_view bytes) const {
  std::ofstream file(path(name), std::ios::binary);
  REQUIRE((file << bytes).flush().good());
  return path(name);
}

std::string seed(const std::string& name) {
  return std::string(io::Mapping(PYSHARD_SEEDS "/" + name).bytes());
}

std::vector<std::string> seed_names(const std::string& harness) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(PYSHARD_SEEDS "/" + harness)) {
    names.push_back(harness + "/" + entry.path().filename().string());
  }
  REQUIRE(!names.empty());
  std::ranges::sort(names);
  return names;
}

std::string tar_member(const std::string& name, std::string_view data, char type) {
  std::string block(512, '\0');
  name.copy(block.data(), 100);
  std::snprintf(&block[124], 12, "%011o", static_cast<unsigned>(data.size()));
  block.replace(148, 8, 8, ' ');
  block[156] = type;
  block.replace(257, 5, "ustar");
  unsigned sum = 0;
  for (const char byte : block) sum += static_cast<uint8_t>(byte);
  std::snprintf(&block[148], 7, "%06o", sum & 0777777);
  return block.append(data).append(-data.size() % 512, '\0');
}

std::string segment_of(const std::vector<std::string>& tars) {
  engine::ScanJob job(tars);
  job.work();
  return job.segment();
}

std::shared_ptr<const index::Index> index_of(const std::shared_ptr<const index::Segment>& segment) {
  std::vector<index::ShardRef> shards;
  for (const auto& entry : segment->entries()) {
    shards.push_back({segment, shards.size(), entry.summary.path, entry.summary.path});
  }
  return std::make_shared<index::Index>(shards);
}

std::shared_ptr<const index::Index> index_of(const std::vector<std::string>& tars) {
  return index_of(std::make_shared<index::Segment>(segment_of(tars)));
}

}  // namespace pyshard::test
