"""Django's SQLite backend, with a queue for writers. Settings name this package as `ENGINE`."""
