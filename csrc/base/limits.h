// Limits on input. docs/reference/bad-data.md lists them for users; each refusal names its limit.
#pragma once

#include <cstdint>

namespace pyshard::limits {

inline constexpr uint64_t kMemberBytes = uint64_t{4} << 30;
inline constexpr uint64_t kHeaderBytes = uint64_t{1} << 20;
inline constexpr uint64_t kNameBytes = 4096;
inline constexpr uint64_t kRecordBytes = uint64_t{1} << 20;
inline constexpr int kLinkDepth = 32;
inline constexpr int kJpegScans = 256;
inline constexpr int kImageSide = 1 << 20;
inline constexpr int64_t kTransformedPixels = int64_t{1} << 29;

}  // namespace pyshard::limits
