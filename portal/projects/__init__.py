"""What the pages and the API share about projects: who may see them, and CSV export."""
