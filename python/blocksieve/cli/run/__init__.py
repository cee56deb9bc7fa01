"""`blocksieve run`: reads a file (inputs), places it on a device, runs a trial, and reports and draws it."""
