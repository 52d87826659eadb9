"""Composing a job, for the pages and the API. The script is the truth; the form is a view of it."""
