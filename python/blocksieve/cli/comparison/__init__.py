"""The parts of `blocksieve compare`. They import the extra's libraries, so are themselves imported on demand."""
