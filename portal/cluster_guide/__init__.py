"""The guide "Using this cluster": what one user needs to know, from the site's current settings.

It leaves out the queues that are closed to the user, and other users' projects and limits.
"""
