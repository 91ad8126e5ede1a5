#include "tar/stream.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "base/error.h"
#include "base/limits.h"

namespace pyshard::tar {
namespace {

bool is_extension(char type) { return std::string_view("gxXLK").find(type) != std::string::npos; }

void check_limit(std::string_view what, uint64_t size, uint64_t limit) {
  if (size <= limit) return;
  throw DataError(std::string(what) + " has " + std::to_string(size) +
                  " bytes, which is over the limit of " + std::to_string(limit));
}

}  // namespace

void StreamParser::feed(std::string_view chunk, const OnFile& on_file) {
  while (!has_ended_) {
    const uint64_t skipped = std::min<uint64_t>(padding_, chunk.size());
    chunk.remove_prefix(skipped);
    padding_ -= skipped;
    std::string_view bytes = chunk.substr(0, wanted_ - partial_.size());
    chunk.remove_prefix(bytes.size());
    if (bytes.size() < wanted_) {
      partial_.append(bytes);
      if (partial_.size() < wanted_) return;
      bytes = partial_;
    }
    try {
      wants_header_ ? read_header(bytes) : read_content(bytes, on_file);
    } catch (const DataError& error) {
      fail(error.what());
    }
    offset_ += round_up(bytes.size(), kBlockBytes);
    partial_.clear();
  }
}

void StreamParser::finish() const {
  if (has_ended_) return;
  if (!wants_header_) fail("the file is cut short inside member '" + name_ + "'");
  if (offset_ == 0 && partial_.empty()) fail("the file is empty");
  if (!is_zero(partial_)) fail("the file is cut short inside a header");
  if (padding_ > 0) fail("the file is cut short after a member");
}

void StreamParser::read_header(std::string_view block) {
  if (is_zero(block)) {
    has_ended_ = true;
    return;
  }
  const Header header = parse_header(block);
  type_ = header.type;
  name_ = header.name;
  wanted_ = header.size;
  wants_header_ = false;
  if (is_extension(type_)) return check_limit("an extension header", wanted_, limits::kHeaderBytes);

  if (!header.prefix.empty()) name_ = std::string(header.prefix) + "/" + name_;
  name_ = next_.name.value_or(global_.name.value_or(name_));
  check_limit("a name", name_.size(), limits::kNameBytes);
  if (type_ == 'S' || next_.sparse) {
    throw DataError("member '" + name_ + "' is sparse; create the tar again without --sparse");
  }
  if (type_ == '\0' && name_.ends_with('/')) type_ = '5';
  // Links, devices, directories and pipes have no content, whatever size they claim.
  const bool has_content = type_ < '1' || type_ > '6';
  wanted_ = has_content ? next_.size.value_or(global_.size.value_or(header.size)) : 0;
  check_limit("member '" + name_ + "'", wanted_, limits::kMemberBytes);
  next_ = {};
}

void StreamParser::read_content(std::string_view content, const OnFile& on_file) {
  if (type_ == '0' || type_ == '\0' || type_ == '7') on_file(name_, content);
  if (type_ == 'g') parse_pax(content, global_);
  if (type_ == 'x' || type_ == 'X') parse_pax(content, next_);
  if (type_ == 'L') next_.name = until_nul(content);
  padding_ = round_up(wanted_, kBlockBytes) - wanted_;
  wanted_ = kBlockBytes;
  wants_header_ = true;
}

void StreamParser::fail(std::string_view cause) const {
  throw DataError(std::string(cause) + " (offset " + std::to_string(offset_) + ")");
}

}  // namespace pyshard::tar
