"""The back end that calls the library: it allocates the results, packs the arguments and calls."""
