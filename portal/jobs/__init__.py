"""What the pages and the API share about jobs: filters and terminals."""
