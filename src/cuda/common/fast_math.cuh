// Functions of one instruction. They spare those that subnormal floats and exact rounding would need.
#pragma once

#include "cuda/warp/warp.cuh"

namespace blocksieve::gpu {

BLOCKSIEVE_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

BLOCKSIEVE_DEVICE float fast_inverse(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

BLOCKSIEVE_DEVICE float fast_root(float x) {
  float result;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

BLOCKSIEVE_DEVICE float fast_log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

}  // namespace blocksieve::gpu
