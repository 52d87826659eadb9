"""Read-only answers about jobs and the site, for the pages, the API and the commands."""
