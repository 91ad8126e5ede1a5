#include "io/mapping.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <system_error>

#include "base/error.h"
#include "io/file.h"

namespace pyshard::io {

Mapping::Mapping(const std::string& path) {
  const File file(path);
  if (file.size() == 0) return;
  // FUSE with direct_io refuses MAP_SHARED. Pages that are never written are shared either way.
  address_ = mmap(nullptr, file.size(), PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (address_ == MAP_FAILED) {
    const int code = errno;
    throw IoError(path, std::generic_category().message(code), code);
  }
  size_ = file.size();
}

Mapping::~Mapping() {
  if (size_ > 0) munmap(address_, size_);
}

std::string copy_mapped(std::string_view first, std::string_view second) {
  std::string copy(first.size() + second.size(), '\0');
  char* out = copy.data();
#ifdef __linux__
  // The kernel copies, and so meets the fault. A signal handler would be displaced by torch's.
  while (!first.empty() || !second.empty()) {
    const iovec to{out, first.size() + second.size()};
    const std::array from{iovec{const_cast<char*>(first.data()), first.size()},
                          iovec{const_cast<char*>(second.data()), second.size()}};
    const ssize_t got = process_vm_readv(getpid(), &to, 1, from.data(), from.size(), 0);
    if (got < 0 && errno != EFAULT) break;  // A sandbox may forbid the call.
    if (got <= 0) throw DataError("the file was cut short while in use");
    const size_t of_first = std::min<size_t>(got, first.size());
    first.remove_prefix(of_first);
    second.remove_prefix(got - of_first);
    out += got;
  }
#endif
  std::ranges::copy(second, std::ranges::copy(first, out).out);
  return copy;
}

void will_need(std::string_view bytes) {
  const size_t into_page = reinterpret_cast<uintptr_t>(bytes.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<char*>(bytes.data()) - into_page, bytes.size() + into_page, MADV_WILLNEED);
}

}  // namespace pyshard::io
