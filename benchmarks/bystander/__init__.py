"""Whether one user can stall the site for another. docs/performance.md describes the method."""
