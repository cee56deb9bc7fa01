"""GPU-profile files, for `blocksieve stack`."""
