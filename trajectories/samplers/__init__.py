"""What a batch means. The loops over rows are in `kernels`."""
