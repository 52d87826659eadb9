"""What qsub, qstat, sbatch and the rest do and print. The client only carries it."""
