"""Where a site keeps its files, and the parts of its settings that are read before Django starts."""
