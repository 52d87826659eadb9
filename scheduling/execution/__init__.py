"""What passes between a job and its nodes: launch requests, staged files and output."""
