"""Starting workers, on this machine or on Slurm."""
