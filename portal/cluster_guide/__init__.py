"""Using this cluster: what one user needs to know of a site, from its present settings.

It leaves out the queues that are closed to them, and other people's projects and limits.
"""
