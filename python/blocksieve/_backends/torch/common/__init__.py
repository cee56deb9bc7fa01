"""What all parts of the back end `torch` use."""
