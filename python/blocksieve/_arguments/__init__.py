"""From what a caller passes to the values of `_types`. Only kinds are checked here: the core checks the rest."""
