"""Replaying jobs through the real planner, on a clock that jumps from event to event."""
