"""The checkpoint file, and the parts of a trajectory as data for it."""
