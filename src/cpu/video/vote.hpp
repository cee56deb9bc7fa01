#pragma once

#include <cstddef>

#include "core/backend.hpp"
#include "video/stages/tail.hpp"
#include "video/stages/voting.hpp"

namespace blocksieve::cpu {

size_t vote_workspace_bytes(const Voting& voting);
void vote(const Voting& voting, const Context& context);
void list_tail(const Tail& tail, const Context& context);

}  // namespace blocksieve::cpu
