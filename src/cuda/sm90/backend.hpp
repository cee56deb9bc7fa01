#pragma once

#include "core/backend.hpp"

namespace blocksieve::sm90 {

extern const Backend kBackend;

}  // namespace blocksieve::sm90
