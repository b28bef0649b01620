"""Speed and memory. Run one with `python -m benchmarks.compare`, or all with `make bench`."""
