// How the warps of a CTA wait for each other and for TMA.
#pragma once

#include "cuda/sm90/common/matrix.cuh"

namespace blocksieve::sm90 {

// True in one lane. Unlike a test of the lane's number, this lets the compiler use uniform registers under it.
BLOCKSIEVE_DEVICE bool is_elected() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// The producer's warpgroup hands most of its registers to the consumers. Each calls one of these first.
template <int kConsumerRegisters>
struct Registers {
  static constexpr int kAtLaunch = 168;
  static constexpr int kProducerRegisters = kAtLaunch - kConsumers * (kConsumerRegisters - kAtLaunch);

  static BLOCKSIEVE_DEVICE void give() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kProducerRegisters));
  }
  static BLOCKSIEVE_DEVICE void take() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kConsumerRegisters));
  }
};

// These two are single pieces of PTX: behind a branch in C++, ptxas would take the warp for divergent, and keep the
// matrix descriptors out of uniform registers.
BLOCKSIEVE_DEVICE void arrive(uint64_t& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(shared_address(&barrier)) : "memory");
}
BLOCKSIEVE_DEVICE void wait(uint64_t& barrier, uint32_t parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               :
               : "r"(shared_address(&barrier)), "r"(parity)
               : "memory");
}

// Passes a buffer between its producer and its consumers, round after round. `parity` is that of the round.
class Handover {
 public:
  BLOCKSIEVE_DEVICE void init(uint32_t consumer_warps) {
    ptx::mbarrier_init(&filled_, 1);
    ptx::mbarrier_init(&released_, consumer_warps * gpu::kWarp);
  }

  // The producer's side. The buffer is filled once TMA has reported `bytes` to the barrier that `fill` gives.
  BLOCKSIEVE_DEVICE void await_release(uint32_t parity) { wait(released_, parity ^ 1); }
  BLOCKSIEVE_DEVICE uint64_t* fill(uint32_t bytes) {
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &filled_, bytes);
    return &filled_;
  }

  // The side of a consumer's warp. Every lane arrives, since an arrival orders only its own thread's reads.
  BLOCKSIEVE_DEVICE void await_fill(uint32_t parity) { wait(filled_, parity); }
  BLOCKSIEVE_DEVICE void release() { arrive(released_); }

 private:
  uint64_t filled_;
  uint64_t released_;
};

// A place in a ring of buffers.
template <int kSize>
struct Cursor {
  int index = 0;
  uint32_t parity = 0;

  // Gives this place, and moves on.
  BLOCKSIEVE_DEVICE Cursor take() {
    const Cursor taken = *this;
    if (++index == kSize) {
      index = 0;
      parity ^= 1;
    }
    return taken;
  }
};

// A queue in shared memory, from one thread to one other. Each of the two threads has a Place of its own, which `send`
// or `discard` moves on.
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

  Box boxes_[kDepth];
};

// The two consumers start their products in turn, so that the softmax of one runs under the products of the other.
class Turns {
 public:
  BLOCKSIEVE_DEVICE explicit Turns(int consumer) : consumer_(consumer) {}

  // Named barriers 1 and 2; __syncthreads has 0.
  BLOCKSIEVE_DEVICE void take() const {
    asm volatile("bar.sync %0, %1;" : : "r"(1 + consumer_), "n"(kConsumers * kWarpgroup) : "memory");
  }
  BLOCKSIEVE_DEVICE void pass() const {
    asm volatile("bar.arrive %0, %1;" : : "r"(2 - consumer_), "n"(kConsumers * kWarpgroup) : "memory");
  }

  // Consumers with separate work need unequal numbers of turns: the first to finish passes until the other has too.
  // `finished` has a bit for each.
  BLOCKSIEVE_DEVICE void finish(int& finished) const {
    for (bool both = false; !both;) {
      take();
      const int before = gpu::uniform(gpu::lane_index() == 0 ? atomicOr(&finished, 1 << consumer_) : 0);
      both = (before >> (1 - consumer_) & 1) != 0;
      pass();
    }
  }

 private:
  int consumer_;
};

}  // namespace blocksieve::sm90
