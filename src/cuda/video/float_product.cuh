// Products of floats on the tensor cores, a slab of channels at a time.
#pragma once

#include "cuda/common/tokens/token_rows.cuh"

namespace blocksieve::gpu {

// sums += a b, on 16 x 8 and 8 x 8 floats, of which the tensor cores use the first 10 bits. A lane holds the columns
// lane % 4 and lane % 4 + 4 of its two rows of a, and those rows of column lane / 4 of b.
BLOCKSIEVE_DEVICE void multiply_floats(float (&sums)[4], const float (&a)[4], const float (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

// A lane's channels of a slab.
struct alignas(kVectorBytes) Channels {
  float at[Piece::kChannels];
};

}  // namespace blocksieve::gpu
