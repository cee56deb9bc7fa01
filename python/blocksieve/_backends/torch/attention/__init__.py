"""Attention and its backward pass.

Queries are cut into tiles and keys into chunks (problem). Each tile's chunks are listed (walk), tiles with lists of
like length form a batch (batch), and a batch's gathered chunks are a small dense problem (fused, formula).
"""
