// Makes a problem's keys and values into 8 bits: one pass takes their statistics, and one writes them.
#pragma once

#include "core/backend.hpp"
#include "cuda/common/tokens/tiling.hpp"

namespace blocksieve::gpu {

// Numbers the chunks of Quantized.
inline Tiling key_chunks(const Pairs& pairs) { return {pairs, Side::kKeys, kChunk, pairs.kv_heads}; }

// Fills `quantized.facts`. Any offset serves the keys, so their mean is that of a sample.
void measure_video(const Problem& problem, const Quantized& quantized, const Context& context);

// Fills `problem.quantized`. Keys past a length, blocks that no query keeps and what is not finite have no part in its
// facts.
void quantize(const Problem& problem, const Context& context);

}  // namespace blocksieve::gpu
