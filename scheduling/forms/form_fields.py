"""Form fields for sizes and times, as people write them."""

from typing import Any

from django import forms
from django.core.exceptions import ValidationError

from scheduling.core import units


class _Quantity(forms.Field):
    def __init__(self, *, least: int = 0, **options: Any) -> None:
        super().__init__(**options)
        self.least = least

    def parse(self, text: str) -> int:
        raise NotImplementedError

    def show(self, value: int) -> str:
        raise NotImplementedError

    def prepare_value(self, value: Any) -> Any:
        return self.show(value) if isinstance(value, int) else value

    def to_python(self, value: Any) -> int | None:
        if not (text := str(self.prepare_value(value) or "").strip()):
            return None
        try:
            if (number := self.parse(text)) < self.least:
                raise ValueError(f"give {self.show(self.least)} at least")
        except ValueError as error:
            raise ValidationError(f"{str(error)[0].upper()}{str(error)[1:]}.") from None
        return number


class SizeField(_Quantity):
    parse, show = staticmethod(units.size_with_unit), staticmethod(units.exact_size)  # type: ignore[assignment]


class DurationField(_Quantity):
    parse, show = staticmethod(units.full_duration), staticmethod(units.clock)  # type: ignore[assignment]
