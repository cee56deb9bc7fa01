"""Keeps an eighth of the blocks, and compares the result with dense attention. Torch and CuPy arrays work alike."""

import numpy as np

import blocksieve as bs

# Each run of 128 tokens is about one of 16 topics, and attends mostly to the runs about the same one.
random = np.random.default_rng(0)
heads, tokens, dim = 4, 4096, 64
topics = 1.2 * random.standard_normal((1, heads, 16, dim), np.float32)[:, :, np.arange(tokens) // 128 % 16]
q, k, v = random.standard_normal((3, 1, heads, tokens, dim), np.float32)
q, k = q + topics, k + topics

mask = bs.select(q, k, density=0.125)
sparse = bs.attention(q, k, v, mask)

dense = bs.attention(q, k, v)
print(f"back end: {bs.backends(q)[0]}")
print(f"density: {mask.density():.3f}")
print(f"relative error: {np.linalg.norm(sparse - dense) / np.linalg.norm(dense):.3f}")
