#include "io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace pyshard::io {
namespace {

[[noreturn]] void throw_errno(const std::string& path) {
  const int code = errno;
  throw IoError(path, std::generic_category().message(code), code);
}

int64_t nanoseconds(const timespec& time) {
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

}  // namespace

File::File(std::string path) : path_(std::move(path)) {
  do {  // O_NONBLOCK keeps a named pipe from blocking here, and does nothing to a regular file.
    descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  } while (descriptor_ < 0 && errno == EINTR);
  if (descriptor_ < 0) throw_errno(path_);
  try {
    size_ = stamp().size;
  } catch (...) {
    close(descriptor_);
    throw;
  }
}

File::~File() { close(descriptor_); }

void File::move_descriptor_to(int lowest) {
  if (descriptor_ >= lowest) return;
  const int moved = fcntl(descriptor_, F_DUPFD_CLOEXEC, lowest);
  if (moved >= 0) close(std::exchange(descriptor_, moved));
}

void File::read(uint64_t offset, std::span<char> out) const {
  constexpr size_t kLargestRead = size_t{1} << 30;
  while (!out.empty()) {
    const ssize_t got = pread(descriptor_, out.data(), std::min(out.size(), kLargestRead),
                              static_cast<off_t>(offset));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) throw_errno(path_);
    if (got == 0) {
      throw IoError(path_, "the file has changed while in use: it was cut short before offset " +
                               std::to_string(offset) + "; open the dataset again");
    }
    offset += got;
    out = out.subspan(got);
  }
}

Stamp File::stamp() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) throw_errno(path_);
  if (!S_ISREG(status.st_mode)) throw IoError(path_, "not a regular file");
  const auto size = static_cast<uint64_t>(status.st_size);
#ifdef __APPLE__
  return {size, nanoseconds(status.st_mtimespec), nanoseconds(status.st_ctimespec)};
#else
  return {size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
#endif
}

}  // namespace pyshard::io
