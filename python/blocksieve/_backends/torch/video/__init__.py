"""The video engine. `forward` runs its stages: layout, ordering, pooling, moments, voting, attention and the tail."""
