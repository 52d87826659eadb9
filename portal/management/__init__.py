"""Fairway's Django management commands."""
