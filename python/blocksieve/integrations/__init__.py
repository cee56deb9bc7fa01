"""One module or package for each host. Each imports its host, so it is itself imported only on demand."""
