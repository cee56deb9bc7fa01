// One row of a mask that is being written.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/mask.hpp"

namespace blocksieve::cpu {

class MaskRow {
 public:
  // Starts with every bit off, those past the last block too.
  MaskRow(const Mask& mask, uint32_t* words) : words_(words) { std::fill_n(words_, mask_words(mask), 0); }
  MaskRow(const Mask& mask, int64_t flat) : MaskRow(mask, mask.bits + flat * mask_words(mask)) {}

  void keep(int block, bool on = true) { words_[block / kWordBits] |= static_cast<uint32_t>(on) << block % kWordBits; }

 private:
  uint32_t* words_;
};

}  // namespace blocksieve::cpu
