"""`blocksieve demo`: the trial of `run`, on a synthetic clip."""
