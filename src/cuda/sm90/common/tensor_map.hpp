// Describes tensors to the tensor memory accelerator (TMA). Each has 16-bit vector rows, and is moved a panel at a
// time.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstddef>

#include "core/tensor.hpp"

namespace blocksieve::sm90 {

// What TMA demands. Under MSVC, cuda.h does not state it.
inline constexpr size_t kMapAlignment = std::max<size_t>(64, alignof(CUtensorMap));

// Coordinates: channel, token, head, batch. What lies outside the tensor is read as zeros and not written.
CUtensorMap map_rows(const Tensor& tensor, int box_rows);

// Coordinates: channel, row, first token, head, batch. A box is a chunk of rows, counted from the first token.
//
// Rows before 0 are read as zeros. So a box at row n - kChunk ends with n tokens and reads nothing behind them, though
// only the GPU knows n. Masking the scores would not do: a weight of zero times a NaN in v is NaN.
// The n tokens cannot come first: the map would have to begin before the tensor, and TMA faults if that is unmapped.
CUtensorMap map_chunks(const Tensor& tensor);

}  // namespace blocksieve::sm90
