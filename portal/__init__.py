"""The Django project, and all that a person touches."""

VERSION = "0.1.0"
