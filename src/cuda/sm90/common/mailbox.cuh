// A queue in shared memory, from one thread to one other.
#pragma once

#include "cuda/sm90/common/barriers.cuh"

namespace blocksieve::sm90 {

// Each of the two threads has a Place of its own, which `send` or `discard` moves on.
template <typename Message, int kDepth>
class Mailbox {
 public:
  using Place = Cursor<kDepth>;

  // A message that several threads write is sent by each of them.
  BLOCKSIEVE_DEVICE void init(uint32_t senders = 1) {
    for (Box& box : boxes_) {
      ptx::mbarrier_init(&box.sent, senders);
      ptx::mbarrier_init(&box.discarded, 1);
    }
  }

  BLOCKSIEVE_DEVICE Message& await_room(const Place& at) {
    wait(boxes_[at.index].discarded, at.parity ^ 1);
    return boxes_[at.index].message;
  }
  BLOCKSIEVE_DEVICE void send(Place& at) { arrive(boxes_[at.take().index].sent); }

  BLOCKSIEVE_DEVICE const Message& await_message(const Place& at) {
    wait(boxes_[at.index].sent, at.parity);
    return boxes_[at.index].message;
  }
  BLOCKSIEVE_DEVICE void discard(Place& at) { arrive(boxes_[at.take().index].discarded); }

 private:
  struct Box {
    uint64_t sent;
    uint64_t discarded;
    Message message;
  };

  static BLOCKSIEVE_DEVICE void arrive(uint64_t& barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(shared_address(&barrier)) : "memory");
  }
  static BLOCKSIEVE_DEVICE void wait(uint64_t& barrier, uint32_t parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 :
                 : "r"(shared_address(&barrier)), "r"(parity)
                 : "memory");
  }

  Box boxes_[kDepth];
};

}  // namespace blocksieve::sm90
