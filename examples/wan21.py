"""Generates a video with Wan2.1, dense and sparse from one seed, and compares the two."""

import dense_and_sparse
import torch
from diffusers import WanPipeline

options = dense_and_sparse.parse(__doc__, model="Wan-AI/Wan2.1-T2V-14B-Diffusers", frames=81, steps=50)
dtypes = {"default": options.dtype, "vae": torch.float32}
pipe = WanPipeline.from_pretrained(options.model, torch_dtype=dtypes)  # type: ignore[no-untyped-call]
raise SystemExit(dense_and_sparse.run(pipe, options, fps=16, guidance_scale=5.0))
