"""Approximates attention over a synthetic video and its prompt. Torch and CuPy arrays work alike."""

import numpy as np

import blocksieve as bs

# Each token shows one of 12 things, wherever it lies, and attends mostly to the tokens that show the same one.
random = np.random.default_rng(0)
heads, dim, grid, prompt = 2, 64, (8, 18, 28), 64
tokens = grid[0] * grid[1] * grid[2] + prompt
looks, contents = random.standard_normal((2, 1, heads, 12, dim), np.float32)[:, :, :, random.integers(12, size=tokens)]
q, k, v = 0.5 * random.standard_normal((3, 1, heads, tokens, dim), np.float32)
q, k, v = q + looks, k + looks, v + contents

out, choice = bs.video_attention(q, k, v, grid, density=0.2, return_choice=True)

dense = bs.attention(q, k, v)
print(f"pairs computed exactly: {choice.density():.3f}")
print(f"relative error: {np.linalg.norm(out - dense) / np.linalg.norm(dense):.3f}")
