// One row of a mask that is being written.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/mask.hpp"

namespace blocksieve::cpu {

class MaskRow {
 public:
  // Starts with every bit off, those past the last block too.
  MaskRow(const Mask& mask, int64_t flat) : words_(mask.bits + flat * mask_words(mask)) {
    std::fill_n(words_, mask_words(mask), 0);
  }

  void keep(int block, bool on = true) { words_[block / kWordBits] |= static_cast<uint32_t>(on) << block % kWordBits; }

 private:
  uint32_t* words_;
};

}  // namespace blocksieve::cpu
