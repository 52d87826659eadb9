"""Fairway's own pages inside Django admin."""
