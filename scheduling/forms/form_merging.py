"""A form that edits stored values saves only what its user changed, however old the page is.

The page carries a baseline: each field's value when it was rendered. When it is sent, each field is
merged three ways, before validation. One that the user left alone takes the value that is stored
now. One that both the user and someone else changed is a conflict: the form is shown again with
what was typed and a new baseline, so that sending it again replaces the other value.

A POST without a baseline, as a script sends, is taken as it is.
"""

import difflib
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast

from django import forms
from django.core.exceptions import ValidationError
from django.http import QueryDict
from django.utils.text import Truncator

BASELINE = "baseline"
# What the same page sent when it last saved. portal/pages/idempotency.py adds it to the POST.
SAVED_BEFORE = "baseline_saved"
_LONGEST_KEPT = 32  # A longer value is in the baseline as a digest.
_LONGEST_QUOTED = 200
_DIFFERENCES_SHOWN = 5
_LINES_COMPARED = 2000  # From the first that differs. The time grows with their square.

Values = dict[str, list[str]]  # By field: its value in the form in which values are compared.
FormClass = TypeVar("FormClass", bound=type[forms.BaseForm])


def _widget(field: forms.BoundField) -> Any:
    widget = field.field.widget
    return getattr(widget, "widget", widget)  # The admin wraps those of related rows.


def _is_set(field: forms.BoundField) -> bool:
    return bool(getattr(_widget(field), "allow_multiple_selected", False))


def _as_sent(widget: Any, name: str, value: Any) -> Values:
    """What a browser sends for a widget that shows this value, by the name of each control."""
    if isinstance(widget, forms.MultiWidget):
        parts: Any = value if isinstance(value, list | tuple) else widget.decompress(value)
        suffixes = vars(widget)["widgets_names"]
        found: Values = {}
        for part, suffix, each in zip(widget.widgets, suffixes, parts, strict=False):
            found |= _as_sent(part, name + suffix, each)
        return found
    if isinstance(widget, forms.CheckboxInput):
        return {name: ["on"] if value else []}
    shown = widget.format_value(value)
    return {name: list(shown) if isinstance(shown, list) else [str(shown or "")]}


def _comparable(field: forms.BoundField, value: Any) -> list[str]:
    sent = _as_sent(_widget(field), "", value).values()
    texts = [re.sub(r"\r\n?", "\n", text) for each in sent for text in each]
    if not isinstance(_widget(field), forms.Textarea):
        texts = [text.replace("\n", "").strip() for text in texts]  # Browsers drop line ends.
    if _is_set(field):
        return sorted(set(texts))
    return [
        text
        if len(text) <= _LONGEST_KEPT
        else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_LONGEST_KEPT]
        for text in texts
        if text
    ]


def _stored(field: forms.BoundField) -> Any:
    return field.field.prepare_value(field.initial)


def _typed(field: forms.BoundField, data: Any) -> list[str]:
    value = field.field.widget.value_from_datadict(data, {}, field.html_name)
    return _comparable(field, field.field.prepare_value(field.field.bound_data(value, None)))


def _editable(form: forms.BaseForm) -> list[forms.BoundField]:
    skipped = (forms.formsets.DELETION_FIELD_NAME,)
    return [f for f in form.visible_fields() if not (f.field.disabled or f.name in skipped)]


def _row_key(prefix: str | None, pk: object) -> str:
    """A row of a formset is known by its primary key, and not by its position."""
    return f"{prefix.rpartition('-')[0]}:{pk}" if prefix else ""


def _key(form: forms.BaseForm) -> str:
    return _row_key(form.prefix, getattr(getattr(form, "instance", None), "pk", None))


def baseline_of(shown: Iterable[forms.BaseForm]) -> str:
    """For the hidden field of a page with these forms."""
    rows = {
        _key(form): {field.name: _comparable(field, _stored(field)) for field in _editable(form)}
        for form in shown
        if isinstance(form, Merging) and not _key(form).endswith(":None")
    }
    return json.dumps(rows, separators=(",", ":"))


class _Page:
    """What a POST says of the page that sent it."""

    def __init__(self, data: Any) -> None:
        self.saved = QueryDict(data.get(SAVED_BEFORE, ""))
        try:
            rows = json.loads(data.get(BASELINE) or "{}")
            self.rows: dict[str, Values] = {
                key: {name: [str(text) for text in texts] for name, texts in row.items()}
                for key, row in rows.items()
            }
        except (ValueError, AttributeError, TypeError, RecursionError):
            self.rows = {}

    def before(self, field: forms.BoundField, row: Values) -> list[str] | None:
        """What the user takes the stored value to be. None if the page had no such field."""
        return (
            _typed(field, self.saved) if self.saved and field.name in row else row.get(field.name)
        )


def _prepared(data: Any) -> Any:
    """A copy that can be changed. The rows of a formset share one, which is read only once."""
    if not hasattr(data, "page"):
        original, data = data, QueryDict(mutable=True)
        for name in original:
            many = hasattr(original, "getlist")
            data.setlist(name, original.getlist(name) if many else [original[name]])
        data.page = _Page(data)
    return data


def _in_words(field: forms.BoundField) -> str:
    widget, value = _widget(field), _stored(field)
    if isinstance(widget, forms.CheckboxInput):
        return "ticked" if value else "unticked"
    texts = [text for each in _as_sent(widget, "", value).values() for text in each if text]
    if isinstance(field.field, forms.ModelChoiceField):
        rows: Any = field.field.queryset
        texts = [str(row) for row in rows.filter(pk__in=texts)]
    elif isinstance(field.field, forms.ChoiceField):
        labels = {str(key): str(label) for key, label in cast(Any, field.field.choices)}
        texts = [labels.get(text, text) for text in texts]
    return f"“{Truncator(', '.join(texts)).chars(_LONGEST_QUOTED)}”" if texts else "empty"


def _common_length(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


def _excerpt(text: str, other: str) -> str:
    """From shortly before the first character in which the two differ."""
    start = max(_common_length(text, other) - 40, 0)
    rest = Truncator(text[start:].replace("\n", " ⏎ ")).chars(_LONGEST_QUOTED)
    return f"“{'…' * bool(start)}{rest}”"


def _differences(theirs: str, mine: str) -> list[str]:
    """A sentence for each of the first places in which two texts differ."""
    stored, typed = (re.split(r"\r\n?|\n", text) for text in (theirs, mine))
    same = _common_length(stored, typed)
    stored, typed = (lines[same : same + _LINES_COMPARED] for lines in (stored, typed))
    found = []
    for kind, start, end, first, last in difflib.SequenceMatcher(None, stored, typed).get_opcodes():
        if kind != "equal":
            now, yours = "\n".join(stored[start:end]), "\n".join(typed[first:last])
            found.append(
                f"At line {same + first + 1} it has "
                f"{_excerpt(now, yours) if start < end else 'nothing'} where you have "
                f"{_excerpt(yours, now) if first < last else 'nothing'}."
            )
    if len(found) > _DIFFERENCES_SHOWN:
        found[_DIFFERENCES_SHOWN:] = ["There are more differences further on."]
    return found


def _conflict(field: forms.BoundField, data: Any) -> list[str]:
    changed = "This was changed after you opened the page"
    again = "Send the form again to replace that with yours."
    theirs, mine = _stored(field), data.get(field.html_name, "")
    if isinstance(theirs, str) and ("\n" in theirs or len(theirs) > _LONGEST_QUOTED):
        return [f"{changed}.", *_differences(theirs, mine), again]
    return [f"{changed}, and is now {_in_words(field)}. {again}"]


class Merging(forms.BaseForm):
    """Use `merging`, which puts this before the form's own class."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conflicts: dict[str | None, list[str]] = {}
        if self.is_bound and BASELINE in self.data:
            self.data = data = _prepared(self.data)
            if (row := data.page.rows.get(_key(self))) is not None:
                for name in self.fields:
                    # Not `self[name]`, which would be kept although a formset replaces the field.
                    field = self.fields[name].get_bound_field(self, name)
                    if not (field.field.disabled or field.is_hidden):
                        self._merge(field, data.page.before(field, row))

    def _merge(self, field: forms.BoundField, before: list[str] | None) -> None:
        data: Any = self.data
        mine, theirs = _typed(field, data), _comparable(field, _stored(field))
        if before is None and field.html_name in data:
            return
        if before is None or mine == before:
            for name, texts in _as_sent(_widget(field), field.html_name, _stored(field)).items():
                data.setlist(name, texts)
                if not texts:
                    del data[name]
            if isinstance(field.field, forms.CharField):
                field.field.strip = False
        elif theirs not in (before, mine):
            merged = (set(theirs) | (set(mine) - set(before))) - (set(before) - set(mine))
            # An empty list often means "all", so it must be what somebody chose.
            if _is_set(field) and (merged or not mine):
                data.setlist(field.html_name, sorted(merged))
            else:
                self.conflicts[field.name] = _conflict(field, data)

    def full_clean(self) -> None:
        super().full_clean()
        for name, texts in self.conflicts.items():
            vars(self).setdefault("cleaned_data", {})
            self.add_error(
                name, ValidationError([ValidationError(t, code="conflict") for t in texts])
            )


def merging(form: FormClass) -> FormClass:
    """The form, with merging done once its own `__init__` has set its fields and initial values."""
    return cast(FormClass, type(form.__name__, (Merging, form), {"__module__": form.__module__}))


class MergingRows(forms.BaseModelFormSet):  # type: ignore[type-arg]
    """Rows that were added elsewhere are not in the POST, and so are left alone. This sees to those
    that were deleted elsewhere, and to those that the same page has added before."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._conflicts: dict[int, str] = {}
        self._pk_name = cast(Any, self.model)._meta.pk.name
        if self.is_bound and BASELINE in self.data and self.management_form.is_valid():
            self.data = _prepared(self.data)
            self._renumber(self._rows_to_keep())

    def _construct_form(self, i: int, **kwargs: Any) -> Any:
        form = super()._construct_form(i, **kwargs)  # type: ignore[misc]
        if i in self._conflicts:
            form.conflicts[None] = [self._conflicts[i]]
        return form

    def _rows_to_keep(self) -> list[tuple[int, bool, str]]:
        """Each row's position in the POST, whether it is stored, and any conflict."""
        data: Any = self.data
        page = data.page
        stored = {str(row.pk) for row in self.get_queryset()}
        kept, added = [], []
        for position in range(self.total_form_count()):
            prefix, is_old = self.add_prefix(position), position < self.initial_form_count()
            pk = data.get(f"{prefix}-{self._pk_name}")
            if is_old and pk in stored:
                kept.append((position, True, ""))
                continue
            fields = _editable(self.form(prefix=prefix))
            if is_old:
                row = page.rows.get(_row_key(prefix, pk), {})
                fields = [field for field in fields if field.name in row]
                is_sent = any(field.html_name in data for field in fields)
                is_changed = any(_typed(f, data) != page.before(f, row) for f in fields)
                if is_sent and is_changed and not data.get(f"{prefix}-DELETE"):
                    text = "This row was deleted after you opened the page."
                    added.append((position, False, f"{text} Save again to add it anew."))
            elif not any(field.html_name in page.saved for field in fields):
                added.append((position, False, ""))
            elif any(_typed(field, data) != _typed(field, page.saved) for field in fields):
                was_blank = not self.form(
                    page.saved.dict() | {BASELINE: ""}, prefix=prefix
                ).has_changed()
                text = "You have saved this row already. Save again to add another like this."
                added.append((position, False, "" if was_blank else text))
        return kept + added

    def _renumber(self, rows: list[tuple[int, bool, str]]) -> None:
        data: Any = self.data
        positions = {str(old): new for new, (old, _, _) in enumerate(rows)}
        pattern = re.compile(rf"((?:initial-)?{re.escape(str(self.prefix))}-)([0-9]+)(-.+)")
        saved = data.page.saved = data.page.saved.copy()
        for values in (data, saved):
            found = [(m, values.pop(m[0])) for m in map(pattern.fullmatch, list(values)) if m]
            for match, texts in found:
                if match[2] in positions:
                    values.setlist(f"{match[1]}{positions[match[2]]}{match[3]}", texts)
        for position, (_, is_stored, conflict) in enumerate(rows):
            if not is_stored:
                data.pop(f"{self.add_prefix(position)}-{self._pk_name}", None)
            if conflict:
                self._conflicts[position] = conflict
        data[self.add_prefix("TOTAL_FORMS")] = str(len(rows))
        data[self.add_prefix("INITIAL_FORMS")] = str(sum(is_stored for _, is_stored, _ in rows))
        del self.management_form  # It has read the old counts.


def merging_rows(formset: Any) -> Any:
    return type(formset.__name__, (MergingRows, formset), {"form": merging(formset.form)})
