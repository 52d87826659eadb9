"""Form fields for sizes and times, as people write them."""

from typing import Any

from django import forms
from django.core.exceptions import ValidationError

from scheduling.core import units


class _QuantityField(forms.Field):
    """A field whose value is an integer, but which is typed and shown with a unit."""

    def __init__(self, *, minimum: int = 0, **options: Any) -> None:
        super().__init__(**options)
        self.minimum = minimum

    def parse(self, text: str) -> int:
        raise NotImplementedError

    def format(self, value: int) -> str:
        raise NotImplementedError

    def prepare_value(self, value: Any) -> Any:
        return self.format(value) if isinstance(value, int) else value

    def to_python(self, value: Any) -> int | None:
        text = str(self.prepare_value(value) or "").strip()
        if not text:
            return None
        try:
            number = self.parse(text)
            if number < self.minimum:
                raise ValueError(f"give {self.format(self.minimum)} at least")
        except ValueError as error:
            raise ValidationError(f"{str(error)[0].upper()}{str(error)[1:]}.") from None
        return number


class SizeField(_QuantityField):
    """A number of bytes, typed as 500MB or 8GB."""

    def parse(self, text: str) -> int:
        return units.parse_size_with_unit(text)

    def format(self, value: int) -> str:
        return units.format_exact_size(value)


class DurationField(_QuantityField):
    """A number of seconds, typed as HH:MM:SS."""

    def parse(self, text: str) -> int:
        return units.parse_full_duration(text)

    def format(self, value: int) -> str:
        return units.format_duration(value)
