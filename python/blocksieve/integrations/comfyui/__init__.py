"""The ComfyUI node. The folder `comfyui` of the repository shows it to ComfyUI."""
