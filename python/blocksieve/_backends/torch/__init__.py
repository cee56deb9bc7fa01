"""The back end `torch`: plain PyTorch, for devices that native code does not serve. It reaches no native code."""
