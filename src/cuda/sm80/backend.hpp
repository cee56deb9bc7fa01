#pragma once

#include "core/backend.hpp"

namespace blocksieve::sm80 {

extern const Backend kBackend;

}  // namespace blocksieve::sm80
