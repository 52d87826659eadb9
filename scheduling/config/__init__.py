"""The site's settings: the cached snapshot of them, their validation and the audit log."""
