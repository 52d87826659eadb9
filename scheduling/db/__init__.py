"""Database access that the ORM does not cover: the lock, wake-ups and fast queries."""
