"""Choosing blocks, by the rules of the native select."""
