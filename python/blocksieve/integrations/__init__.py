"""`apply`, what all hosts share, and a folder for each host. A host is imported only once it is in use."""
