"""Model fields for values that Django has no field for. Migrations import them by name."""

from typing import Any

from django.db import models

from scheduling.indices import IndexSet


class IndexSetField(models.Field):
    """A set of array indices, stored as text such as `1-9:2,20`."""

    def get_internal_type(self) -> str:
        return "TextField"

    def from_db_value(self, value: str | None, *_: Any) -> IndexSet | None:
        return None if value is None else IndexSet.parse(value)

    def to_python(self, value: Any) -> Any:
        return IndexSet.parse(value) if isinstance(value, str) else value

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else str(value)


class OsTextField(models.Field):
    """A script or a path. It is a `str` in Python, but stored as bytes, as it need not be UTF-8."""

    def get_internal_type(self) -> str:
        return "BinaryField"

    def from_db_value(self, value: bytes | None, *_: Any) -> str | None:
        return None if value is None else bytes(value).decode("utf-8", "surrogateescape")

    def get_prep_value(self, value: Any) -> bytes | None:
        return None if value is None else value.encode("utf-8", "surrogateescape")
