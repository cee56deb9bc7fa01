"""The parts of `blocksieve compare`. All but `command` import the extra's libraries, so are imported on demand."""
