// A checked call of video attention.
#pragma once

#include "select/selection.hpp"

namespace blocksieve {

struct Video : Problem {
  Interval grid{};  // of tokens
  Budget budget{};
  bool has_tail = true;
  // Optional results.
  Tensor q_order{};
  Tensor k_order{};
  Tensor probe{};
  Mask chosen{};
  int skipped_stages = 0;
};

Video make_video(const blocksieve_video_args& args);

}  // namespace blocksieve
