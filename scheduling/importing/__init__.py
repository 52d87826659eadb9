"""Bringing in a site's users, projects and past accounting. See docs/importing.md."""
