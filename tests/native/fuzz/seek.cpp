#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/hash.h"
#include "fuzz/harnesses.h"
#include "index/seek_file.h"

namespace pyshard::fuzz {
namespace {

std::vector<char> with_directory_hash(std::string_view input) {
  std::vector<char> bytes(input.begin(), input.end());
  if (input.size() < 16) return bytes;
  const size_t footer = input.size() - 16;
  const auto size = load<uint64_t>(&input[footer]);
  if (size > footer) return bytes;
  const uint64_t hash = hash_bytes(input.substr(footer - size, size));
  std::memcpy(&bytes[footer + 8], &hash, sizeof hash);
  return bytes;
}

bool lies_in(std::string_view part, std::string_view whole) {
  return part.empty() || (part.begin() >= whole.begin() && part.end() <= whole.end());
}

}  // namespace

void check_seek(std::string_view input) {
  const std::vector<char> bytes = with_directory_hash(input);
  const std::string_view file(bytes.data(), bytes.size());
  try {
    for (const auto& section : index::SeekFile::parse(file)) {
      expect(lies_in(section.bytes, file), "a section lies in its file");
      for (size_t i = 0; i < 12; ++i) {
        const std::string table = index::find_seek_table(section.bytes, i / 3, i % 3);
        expect(section.bytes.find(table) != std::string_view::npos, "a table lies in its section");
      }
    }
  } catch (const DataError& error) {
    expect(*error.what() != '\0', "a refusal has a cause");
  }
}

}  // namespace pyshard::fuzz
