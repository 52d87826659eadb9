"""The Django project: the web portal, the API, the user commands and the `fairway` program."""

VERSION = "0.1.0"
