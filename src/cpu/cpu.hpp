// What the CPU offers to the rest of the library.
#pragma once

#include "core/backend.hpp"
#include "select/operations.hpp"
#include "video/operations.hpp"

namespace blocksieve::cpu {

extern const Backend kBackend;
extern const MaskOperations kMaskOperations;
extern const TokenOperations kTokenOperations;

// The instruction set in use. Throws if BLOCKSIEVE_CPU_ISA names none.
const char* isa_name();

}  // namespace blocksieve::cpu
