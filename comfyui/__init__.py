"""Shows ComfyUI the Blocksieve node. The node's code is in the package, so the two are always of one version."""

import sys
from importlib.util import find_spec

if find_spec("blocksieve") is None:
    raise ImportError(
        f'the Blocksieve node needs the package blocksieve in ComfyUI\'s Python: run "{sys.executable}" -m pip install '
        "with its wheel, or with the folder of its source"
    )

from blocksieve.integrations.comfyui.node import BlocksieveAttention

NODE_CLASS_MAPPINGS = {"BlocksieveAttention": BlocksieveAttention}
NODE_DISPLAY_NAME_MAPPINGS = {"BlocksieveAttention": "Blocksieve Sparse Attention"}
