// Each library is optional: the build defines PYSHARD_JPEG, PYSHARD_PNG and PYSHARD_WEBP for those
// that it has. The JPEG fast path needs none. An opener returns null for a variant of its format
// that it leaves to Pillow.
//
// Note [Error jumps]
// libjpeg and libpng report an error by calling a function that must not return, and an exception
// must not pass through their C frames. So that function records the message and longjmps to
// ErrorJump::guard, which throws. The jump skips destructors: code under a guard must not create
// objects that have one.
#pragma once

#include <array>
#include <csetjmp>
#include <cstdio>
#include <string>
#include <string_view>

#include "base/error.h"
#include "image/core/decoder.h"

namespace pyshard::image {

// For a build that lacks libjpeg, see Note [JPEG without libjpeg].
std::unique_ptr<Decoder> open_jpeg(std::string_view bytes, const DecodeOptions& options);
// Null for a kind of JPEG that is left to `open_jpeg`.
std::unique_ptr<Decoder> open_fast_jpeg(std::string_view bytes, const DecodeOptions& options,
                                        std::string_view seek_table);
std::unique_ptr<Decoder> open_png(std::string_view bytes, const DecodeOptions& options);
std::unique_ptr<Decoder> open_webp(std::string_view bytes, const DecodeOptions& options);

std::string jpeg_version();
std::string png_version();
std::string webp_version();

class ErrorJump {
 public:
  explicit ErrorJump(const char* format) : format_(format) {}

  template <typename Calls>
  void guard(Calls calls) {
    if (setjmp(target_) != 0) {
      if (message_[0] == '\0') throw std::bad_alloc();
      throw DataError(std::string("bad ") + format_ + ": " + message_.data());
    }
    calls();
  }

  [[noreturn]] void fail(const char* message) {
    std::snprintf(message_.data(), message_.size(), "%s", message);
    std::longjmp(target_, 1);
  }

  // That is no fault of the image's.
  [[noreturn]] void fail_for_memory() { fail(""); }

 private:
  const char* format_;
  std::jmp_buf target_{};
  std::array<char, 256> message_{};
};

}  // namespace pyshard::image
