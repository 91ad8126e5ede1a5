#pragma once

#include <vector>

#include "tar/members.h"

namespace pyshard::tar {

// Turns each link that leads to a member of the same tar into that member, under the link's name.
// The others stay links. Nothing is ever looked up on disk.
void resolve_links(std::vector<Member>& members);

}  // namespace pyshard::tar
