"""The two back ends, `native` and `torch`, and the interface that both have."""
