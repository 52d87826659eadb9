"""Replays jobs through the real planner, on a clock that jumps from event to event.

engine.py is the simulator. Its jobs come from a trace (swf.py) or from the site's own records
(history.py). The what-if page proposes new settings (changes.py), and runs a background process
(replays.py) that simulates the site's history with and without them (comparison.py).
"""
