"""The composer: the logic behind the New job page and the API's /compose/ routes.

The script is the only store of a job's settings. The form's fields are read from its directives,
and written back into them.
"""
