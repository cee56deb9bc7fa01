"""Ordinary calls, through each interface, beside what a user would call in torch."""
