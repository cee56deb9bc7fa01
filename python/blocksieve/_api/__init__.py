"""The public functions and classes. Each checks its arguments, and goes on to `_dispatch` or `_torch_ops`."""
