"""The parts of `blocksieve stack`: reading a GPU-profile file, and planning its steps."""
