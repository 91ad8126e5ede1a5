#include "io/open_files.h"

#include <sys/resource.h>
#include <sys/select.h>

#include <algorithm>
#include <cstdint>
#include <list>
#include <map>
#include <utility>

#include "base/fork.h"

namespace pyshard::io {
namespace {

using Key = std::pair<uintptr_t, size_t>;  // The owner, and its number for the file.
using Files = std::list<std::pair<Key, std::shared_ptr<const File>>>;

struct Lru {
  Files files;  // Most recently used first.
  std::map<Key, Files::iterator> places;
};

// The caller holds shared_state_mutex().
Lru& lru() {
  static Lru* const instance = new Lru;
  return *instance;
}

size_t capacity() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  constexpr rlim_t kMost = 1 << 16;  // Each also takes some of the kernel's memory.
  return std::clamp<rlim_t>(limit.rlim_cur / 4, 1, kMost);
}

}  // namespace

OpenFiles::~OpenFiles() { close(); }

std::shared_ptr<const File> OpenFiles::get(size_t number, const std::string& path) const {
  const Key key{reinterpret_cast<uintptr_t>(this), number};
  {
    const std::lock_guard lock(shared_state_mutex());
    auto& [files, places] = lru();
    if (const auto found = places.find(key); found != places.end()) {
      files.splice(files.begin(), files, found->second);
      return files.front().second;
    }
  }
  auto file = std::make_shared<File>(path);
  const size_t most = capacity();
  // `select` only takes low descriptors, so those are left to the rest of the program.
  if (most > FD_SETSIZE / 2) file->move_descriptor_to(FD_SETSIZE);
  Files evicted;  // Closed after the lock is released.
  const std::lock_guard lock(shared_state_mutex());
  auto& [files, places] = lru();
  if (!places.contains(key)) {
    files.emplace_front(key, file);
    places[key] = files.begin();
  }
  while (files.size() > most) {
    places.erase(files.back().first);
    evicted.splice(evicted.end(), files, std::prev(files.end()));
  }
  return file;
}

void OpenFiles::close() const {
  const auto owner = reinterpret_cast<uintptr_t>(this);
  Files evicted;
  const std::lock_guard lock(shared_state_mutex());
  auto& [files, places] = lru();
  auto place = places.lower_bound({owner, 0});
  while (place != places.end() && place->first.first == owner) {
    evicted.splice(evicted.end(), files, place->second);
    place = places.erase(place);
  }
}

}  // namespace pyshard::io
