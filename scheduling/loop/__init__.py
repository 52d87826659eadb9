"""The scheduling loop, which a django-q2 worker hosts."""
