"""The pieces of `blocksieve bench`, each usable alone in a tuning script."""
