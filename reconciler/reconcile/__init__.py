"""One container, from its evidence to its repair."""
