"""What the commands of PBS, Grid Engine and Slurm share."""
