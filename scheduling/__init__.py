"""The scheduler: jobs, queues and accounting, and the loop that decides what runs where."""
