"""Generates a video with Wan2.2, dense and sparse from one seed, and compares the two. Both experts become sparse."""

import dense_and_sparse
import torch
from diffusers import WanPipeline

options = dense_and_sparse.parse(__doc__, model="Wan-AI/Wan2.2-T2V-A14B-Diffusers", frames=81, steps=40)
dtypes = {"default": options.dtype, "vae": torch.float32}
pipe = WanPipeline.from_pretrained(options.model, torch_dtype=dtypes)  # type: ignore[no-untyped-call]
if pipe.transformer_2 is None:  # the 5B model
    raise SystemExit(dense_and_sparse.run(pipe, options, fps=24, guidance_scale=5.0))
raise SystemExit(dense_and_sparse.run(pipe, options, fps=16, guidance_scale=4.0, guidance_scale_2=3.0))
