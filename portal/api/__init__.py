"""The REST API, with a module for each group of routes. docs/api.md describes it.

drf-spectacular publishes the docstrings of serializers, views and their methods in the OpenAPI
schema, so those are written for the API's users. Notes for developers are comments. A component of
the schema has its serializer's name without the suffix, unless `component_name` sets another.
"""
