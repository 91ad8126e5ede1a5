#include <cstdlib>
#include <stdexcept>
#include <string>

#include "image/kernels/kernels.h"

namespace pyshard::image {
namespace {

const Kernels& choose() {
  const char* wanted = std::getenv("PYSHARD_SIMD");
  std::string names;
  for (const Kernels* candidate : available_kernels()) {
    if (wanted == nullptr || *wanted == '\0' || std::string(wanted) == candidate->name) {
      return *candidate;
    }
    names.append(" ").append(candidate->name);
  }
  throw std::invalid_argument(std::string("PYSHARD_SIMD=") + wanted +
                              " cannot run on this CPU; unset it, or choose from:" + names);
}

}  // namespace

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> all{avx512_kernels(), avx2_kernels(), neon_kernels(),
                                  &scalar_kernels()};
  std::erase(all, nullptr);
  return all;
}

const Kernels& kernels() {
  static const Kernels& chosen = choose();
  return chosen;
}

}  // namespace pyshard::image
