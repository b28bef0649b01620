"""Storage: what a step looks like, and how steps get into and out of the ring."""
