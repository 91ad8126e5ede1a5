#include "tar/links.h"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <unordered_map>

#include "base/limits.h"

namespace pyshard::tar {
namespace {

using Kind = Member::Kind;
using Path = std::filesystem::path;

bool is_link(const Member& member) {
  return member.kind == Kind::kHardLink || member.kind == Kind::kSymbolicLink;
}

// The member that each link names. A hard link means the latest one before it, and a symbolic
// link the latest one of all, as when the tar is unpacked.
std::vector<std::optional<size_t>> direct_targets(const std::vector<Member>& members) {
  std::vector<std::optional<size_t>> targets(members.size());
  std::unordered_map<std::string, size_t> latest;
  const auto find = [&](const Path& path) {
    const auto found = latest.find(path.lexically_normal().string());
    return found == latest.end() ? std::nullopt : std::optional(found->second);
  };
  for (size_t i = 0; i < members.size(); ++i) {
    if (members[i].kind == Kind::kHardLink) targets[i] = find(members[i].link);
    latest[Path(members[i].name).lexically_normal().string()] = i;
  }
  for (size_t i = 0; i < members.size(); ++i) {
    if (members[i].kind == Kind::kSymbolicLink) {
      targets[i] = find(Path(members[i].name).parent_path() / members[i].link);
    }
  }
  return targets;
}

}  // namespace

void resolve_links(std::vector<Member>& members) {
  if (std::ranges::none_of(members, is_link)) return;
  const auto targets = direct_targets(members);
  for (size_t i = 0; i < members.size(); ++i) {
    size_t target = i;
    for (int depth = 0; depth < limits::kLinkDepth; ++depth) {
      target = targets[target].value_or(target);
    }
    if (!is_link(members[target])) {
      members[i].kind = members[target].kind;
      members[i].extent = members[target].extent;
    }
  }
}

}  // namespace pyshard::tar
