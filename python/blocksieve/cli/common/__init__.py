"""What several commands, and the scripts in benchmarks/, share."""
