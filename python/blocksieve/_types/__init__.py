"""The values that pass between the layers: masks, options and results. They run nothing."""
