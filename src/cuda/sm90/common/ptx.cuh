// The namespace `ptx`: the toolkit's wrappers of single instructions. CUDA 12.4 lacks those for TMA, and gets them
// here.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

#include "cuda/warp/shared.cuh"

#if CUDA_VERSION >= 12050

namespace blocksieve::sm90 {
namespace ptx = cuda::ptx;
}  // namespace blocksieve::sm90

#else

namespace blocksieve::sm90::ptx {

using cuda::ptx::mbarrier_arrive_expect_tx;
using cuda::ptx::scope_cta;
using cuda::ptx::sem_release;
using cuda::ptx::space_cluster;
using cuda::ptx::space_cluster_t;
using cuda::ptx::space_global;
using cuda::ptx::space_global_t;
using cuda::ptx::space_shared;
using cuda::ptx::space_shared_t;
using gpu::shared_address;

template <int kValue>
struct n32_t {};

BLOCKSIEVE_DEVICE void mbarrier_init(uint64_t* barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" : : "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

BLOCKSIEVE_DEVICE void fence_proxy_async(space_shared_t) {
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

BLOCKSIEVE_DEVICE void cp_async_bulk(space_cluster_t, space_global_t, void* to, const void* from, uint32_t bytes,
                                     uint64_t* full) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(full))
               : "memory");
}

BLOCKSIEVE_DEVICE void cp_async_bulk_tensor(space_cluster_t, space_global_t, void* to, const CUtensorMap* map,
                                            const int32_t (&at)[4], uint64_t* full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];"
      :
      : "r"(shared_address(to)), "l"(map), "r"(shared_address(full)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
      : "memory");
}

BLOCKSIEVE_DEVICE void cp_async_bulk_tensor(space_cluster_t, space_global_t, void* to, const CUtensorMap* map,
                                            const int32_t (&at)[5], uint64_t* full) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
      :
      : "r"(shared_address(to)), "l"(map), "r"(shared_address(full)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
        "r"(at[4])
      : "memory");
}

BLOCKSIEVE_DEVICE void cp_async_bulk_tensor(space_global_t, space_shared_t, const CUtensorMap* map,
                                            const int32_t (&at)[4], const void* from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.tile.bulk_group [%0, {%2, %3, %4, %5}], [%1];"
               :
               : "l"(map), "r"(shared_address(from)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
               : "memory");
}

BLOCKSIEVE_DEVICE void cp_async_bulk_commit_group() { asm volatile("cp.async.bulk.commit_group;"); }

template <int kPending>
BLOCKSIEVE_DEVICE void cp_async_bulk_wait_group_read(n32_t<kPending>) {
  asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(kPending) : "memory");
}

}  // namespace blocksieve::sm90::ptx

#endif
