"""Generates a video with HunyuanVideo, dense and sparse from one seed, and compares the two."""

import dense_and_sparse
import torch
from diffusers import HunyuanVideoPipeline

options = dense_and_sparse.parse(__doc__, model="hunyuanvideo-community/HunyuanVideo", frames=129, steps=50)
dtypes = {"default": torch.float32 if options.device == "cpu" else torch.float16, "transformer": options.dtype}
pipe = HunyuanVideoPipeline.from_pretrained(options.model, torch_dtype=dtypes)  # type: ignore[no-untyped-call]
pipe.vae.enable_tiling()  # to save memory
raise SystemExit(dense_and_sparse.run(pipe, options, fps=24))
