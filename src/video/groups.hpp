// A video's heads go through the stages in groups, so that only one group's keys and values are copied at a time. No
// head's result depends on another's, so none depends on the groups.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/workspace.hpp"
#include "video/stages/ordering.hpp"
#include "video/video.hpp"

namespace blocksieve {

// Some key heads of every sequence, and their query heads.
class HeadGroup {
 public:
  HeadGroup(const Video& video, int64_t first, int64_t count)
      : first_(first), count_(count), members_(video.heads / video.kv_heads) {}

  // Its chosen mask keeps its shape, and begins with the group's first head.
  [[nodiscard]] Video of(Video video) const;
  [[nodiscard]] Ordering of(Ordering ordering) const;
  [[nodiscard]] VideoBackward of(VideoBackward pass) const;

 private:
  void cut_by_queries(Tensor& tensor, int axis = 1) const;
  void cut_by_keys(Tensor& tensor) const;

  int64_t first_;
  int64_t count_;
  int64_t members_;  // query heads to a key head
};

// Key heads in each group but the last. `copies` is how many times a pass copies as much as the keys and values.
int64_t group_size(const Video& video, int copies = 1);

// Calls `visit(group, its workspace)` for each group of `size` key heads. They take turns in the memory from `start`
// on, and `workspace` goes on behind all of them.
template <typename Visit>
void for_each_group(const Video& video, int64_t size, const Workspace start, Workspace& workspace, const Visit& visit) {
  for (int64_t first = 0; first < video.kv_heads; first += size) {
    Workspace of_group = start;
    visit(HeadGroup(video, first, std::min(size, video.kv_heads - first)), of_group);
    workspace.pass(of_group);
  }
}

}  // namespace blocksieve
