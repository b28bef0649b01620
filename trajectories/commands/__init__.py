"""What `python -m trajectories` can do, a file each."""
