"""The pages that list, show and submit jobs."""
