"""include/blocksieve.h for Python: its numbers and structs, and the loaded library."""
