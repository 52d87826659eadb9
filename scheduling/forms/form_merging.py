"""Three-way merging for forms, so that an old page saves only what its user changed.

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
from typing import Any, NamedTuple, TypeVar, cast

from django import forms
from django.core.exceptions import ValidationError
from django.http import QueryDict
from django.utils.text import Truncator

BASELINE = "baseline"
# What the same page sent when it last saved. portal/pages/idempotency.py adds it to the POST.
SAVED_BEFORE = "baseline_saved"
_MAX_BASELINE_LENGTH = 32  # A longer value is in the baseline as a digest.
_MAX_QUOTED_LENGTH = 200
_MAX_DIFFERENCES = 5
# Counted from the first line that differs. The time grows with the square of this number.
_MAX_LINES_COMPARED = 2000

Values = dict[str, list[str]]  # Each field's value, normalised for comparing.
FormClass = TypeVar("FormClass", bound=type[forms.BaseForm])


def _widget(field: forms.BoundField) -> Any:
    widget = field.field.widget
    return getattr(widget, "widget", widget)  # The admin wraps the widgets of foreign keys.


def _is_multiple_choice(field: forms.BoundField) -> bool:
    return bool(getattr(_widget(field), "allow_multiple_selected", False))


def _as_sent(widget: Any, name: str, value: Any) -> Values:
    """Return what a browser sends for a widget that shows this value, by each control's name."""
    if isinstance(widget, forms.MultiWidget):
        parts: Any = value if isinstance(value, list | tuple) else widget.decompress(value)
        controls = widget.get_context(name, parts, None)["widget"]["subwidgets"]
        sent: Values = {}
        for subwidget, control, part in zip(widget.widgets, controls, parts, strict=False):
            sent |= _as_sent(subwidget, control["name"], part)
        return sent
    if isinstance(widget, forms.CheckboxInput):
        return {name: ["on"] if value else []}
    shown = widget.format_value(value)
    return {name: list(shown) if isinstance(shown, list) else [str(shown or "")]}


def _comparable(field: forms.BoundField, value: Any) -> list[str]:
    """Normalise a field's value, so that a stored and a submitted value can be compared."""
    sent = _as_sent(_widget(field), "", value).values()
    texts = [re.sub(r"\r\n?", "\n", text) for each in sent for text in each]
    if not isinstance(_widget(field), forms.Textarea):
        texts = [text.replace("\n", "").strip() for text in texts]  # Browsers drop line ends.
    if _is_multiple_choice(field):
        return sorted(set(texts))
    return [_digest_if_long(text) for text in texts if text]


def _digest_if_long(text: str) -> str:
    if len(text) <= _MAX_BASELINE_LENGTH:
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_MAX_BASELINE_LENGTH]


def _stored_value(field: forms.BoundField) -> Any:
    return field.field.prepare_value(field.initial)


def _submitted_value(field: forms.BoundField, data: Any) -> list[str]:
    value = field.field.widget.value_from_datadict(data, {}, field.html_name)
    return _comparable(field, field.field.prepare_value(field.field.bound_data(value, None)))


def _editable_fields(form: forms.BaseForm) -> list[forms.BoundField]:
    skipped = (forms.formsets.DELETION_FIELD_NAME,)
    return [f for f in form.visible_fields() if not (f.field.disabled or f.name in skipped)]


def _row_key(prefix: str | None, pk: object) -> str:
    """Return a form's key in the baseline. A formset's rows go by primary key, not by position."""
    return f"{prefix.rpartition('-')[0]}:{pk}" if prefix else ""


def _form_key(form: forms.BaseForm) -> str:
    return _row_key(form.prefix, getattr(getattr(form, "instance", None), "pk", None))


def encode_baseline(shown: Iterable[forms.BaseForm]) -> str:
    """Return the value of the hidden baseline field for a page that shows these forms."""
    rows = {
        _form_key(form): {
            field.name: _comparable(field, _stored_value(field)) for field in _editable_fields(form)
        }
        for form in shown
        if isinstance(form, MergingForm) and not _form_key(form).endswith(":None")
    }
    return json.dumps(rows, separators=(",", ":"))


class _SubmittedPage:
    """What a POST records about the page that sent it: its baseline, and what it last saved."""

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

    def original_value(self, field: forms.BoundField, row: Values) -> list[str] | None:
        """Return the stored value as the user last saw it, or None if the page lacked the field."""
        if self.saved and field.name in row:
            return _submitted_value(field, self.saved)
        return row.get(field.name)


def _mutable_data(data: Any) -> Any:
    """Return a mutable copy of POST data, with its `_SubmittedPage` as the attribute `page`.

    The rows of a formset share one copy, so that the baseline is parsed only once.
    """
    if hasattr(data, "page"):
        return data
    copy: Any = QueryDict(mutable=True)
    for name in data:
        copy.setlist(name, data.getlist(name) if hasattr(data, "getlist") else [data[name]])
    copy.page = _SubmittedPage(copy)
    return copy


def _describe_stored_value(field: forms.BoundField) -> str:
    widget = _widget(field)
    value = _stored_value(field)
    if isinstance(widget, forms.CheckboxInput):
        return "ticked" if value else "unticked"
    texts = [text for each in _as_sent(widget, "", value).values() for text in each if text]
    if isinstance(field.field, forms.ModelChoiceField):
        rows: Any = field.field.queryset
        texts = [str(row) for row in rows.filter(pk__in=texts)]
    elif isinstance(field.field, forms.ChoiceField):
        labels = {str(key): str(label) for key, label in cast(Any, field.field.choices)}
        texts = [labels.get(text, text) for text in texts]
    return f"“{Truncator(', '.join(texts)).chars(_MAX_QUOTED_LENGTH)}”" if texts else "empty"


def _common_prefix_length(one: Sequence[str], other: Sequence[str]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


def _excerpt(text: str, other: str) -> str:
    """Quote `text` from shortly before the first character in which it differs from `other`."""
    start = max(_common_prefix_length(text, other) - 40, 0)
    rest = Truncator(text[start:].replace("\n", " ⏎ ")).chars(_MAX_QUOTED_LENGTH)
    return f"“…{rest}”" if start else f"“{rest}”"


def _describe_differences(theirs: str, mine: str) -> list[str]:
    """Return a sentence for each of the first few places in which two texts differ."""
    stored, typed = (re.split(r"\r\n?|\n", text) for text in (theirs, mine))
    common_lines = _common_prefix_length(stored, typed)
    stored, typed = (
        lines[common_lines : common_lines + _MAX_LINES_COMPARED] for lines in (stored, typed)
    )
    sentences = []
    for operation, start, end, first, last in difflib.SequenceMatcher(
        None, stored, typed
    ).get_opcodes():
        if operation != "equal":
            now, yours = "\n".join(stored[start:end]), "\n".join(typed[first:last])
            sentences.append(
                f"At line {common_lines + first + 1} it has "
                f"{_excerpt(now, yours) if start < end else 'nothing'} where you have "
                f"{_excerpt(yours, now) if first < last else 'nothing'}."
            )
    if len(sentences) > _MAX_DIFFERENCES:
        sentences[_MAX_DIFFERENCES:] = ["There are more differences further on."]
    return sentences


def _conflict_messages(field: forms.BoundField, data: Any) -> list[str]:
    changed = "This was changed after you opened the page"
    again = "Send the form again to replace that with yours."
    theirs, mine = _stored_value(field), data.get(field.html_name, "")
    if isinstance(theirs, str) and ("\n" in theirs or len(theirs) > _MAX_QUOTED_LENGTH):
        return [f"{changed}.", *_describe_differences(theirs, mine), again]
    return [f"{changed}, and is now {_describe_stored_value(field)}. {again}"]


class MergingForm(forms.BaseForm):
    """A form that merges its POST with the stored values. Apply it through `with_merging`."""

    def __init__(self, *args: Any, row_conflict: str = "", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Messages by field name. None is the key for the form as a whole.
        self.conflicts: dict[str | None, list[str]] = {None: [row_conflict]} if row_conflict else {}
        if not (self.is_bound and BASELINE in self.data):
            return
        self.data = data = _mutable_data(self.data)
        row = data.page.rows.get(_form_key(self))
        if row is None:
            return
        for name in self.fields:
            # `self[name]` would be cached, although a formset may still replace the field.
            field = self.fields[name].get_bound_field(self, name)
            if not (field.field.disabled or field.is_hidden):
                self._merge(field, data.page.original_value(field, row))

    def _merge(self, field: forms.BoundField, original: list[str] | None) -> None:
        """Rewrite one field's POST data to the merged value, or record a conflict."""
        data: Any = self.data
        mine = _submitted_value(field, data)
        theirs = _comparable(field, _stored_value(field))
        if original is None and field.html_name in data:
            return
        if original is None or mine == original:
            for name, texts in _as_sent(
                _widget(field), field.html_name, _stored_value(field)
            ).items():
                data.setlist(name, texts)
                if not texts:
                    del data[name]
            if isinstance(field.field, forms.CharField):
                field.field.strip = False
        elif theirs not in (original, mine):
            added = set(mine) - set(original)
            removed = set(original) - set(mine)
            merged = (set(theirs) | added) - removed
            # An empty list often means "all", so it must be what somebody chose.
            if _is_multiple_choice(field) and (merged or not mine):
                data.setlist(field.html_name, sorted(merged))
            else:
                self.conflicts[field.name] = _conflict_messages(field, data)

    def full_clean(self) -> None:
        super().full_clean()
        for name, texts in self.conflicts.items():
            vars(self).setdefault("cleaned_data", {})
            self.add_error(
                name, ValidationError([ValidationError(t, code="conflict") for t in texts])
            )


def with_merging(form: FormClass) -> FormClass:
    """Return a subclass that merges after the form's own `__init__` has set fields and values."""
    return cast(
        FormClass, type(form.__name__, (MergingForm, form), {"__module__": form.__module__})
    )


class _SubmittedRow(NamedTuple):
    """A row of a formset's POST that is to be kept."""

    position: int  # In the POST.
    is_stored: bool
    conflict: str = ""


class MergingFormSet(forms.BaseModelFormSet):  # type: ignore[type-arg]
    """A model formset that copes with rows that changed after its page was rendered.

    Rows that were added elsewhere are not in the POST, and so are left alone. This class handles
    rows that were deleted elsewhere, and rows that the same page has already added.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._conflicts: dict[int, str] = {}
        self._pk_name = cast(Any, self.model)._meta.pk.name
        if self.is_bound and BASELINE in self.data and self.management_form.is_valid():
            self.data = _mutable_data(self.data)
            self._renumber(self._rows_to_keep())

    def get_form_kwargs(self, index: int | None) -> dict[str, Any]:
        kwargs = super().get_form_kwargs(index)
        if index in self._conflicts:
            kwargs["row_conflict"] = self._conflicts[index]
        return kwargs

    def _rows_to_keep(self) -> list[_SubmittedRow]:
        """Return the submitted rows that are still stored, followed by those to be added."""
        stored_pks = {str(row.pk) for row in self.get_queryset()}
        kept, added = [], []
        for position in range(self.total_form_count()):
            pk = self.data.get(f"{self.add_prefix(position)}-{self._pk_name}")
            if position >= self.initial_form_count():
                added.append(self._new_row(position))
            elif pk in stored_pks:
                kept.append(_SubmittedRow(position, is_stored=True))
            else:
                added.append(self._row_deleted_elsewhere(position, pk))
        return kept + [row for row in added if row]

    def _row_deleted_elsewhere(self, position: int, pk: object) -> _SubmittedRow | None:
        """Offer to add a deleted row again if the user edited it. Otherwise drop it."""
        data: Any = self.data
        prefix = self.add_prefix(position)
        baseline = data.page.rows.get(_row_key(prefix, pk), {})
        fields = [f for f in _editable_fields(self.form(prefix=prefix)) if f.name in baseline]
        is_sent = any(field.html_name in data for field in fields)
        is_changed = any(
            _submitted_value(field, data) != data.page.original_value(field, baseline)
            for field in fields
        )
        if not (is_sent and is_changed) or data.get(f"{prefix}-DELETE"):
            return None
        conflict = "This row was deleted after you opened the page. Save again to add it anew."
        return _SubmittedRow(position, is_stored=False, conflict=conflict)

    def _new_row(self, position: int) -> _SubmittedRow | None:
        """Keep an added row, unless the same page has already saved it with the same values."""
        data: Any = self.data
        saved = data.page.saved
        prefix = self.add_prefix(position)
        fields = _editable_fields(self.form(prefix=prefix))
        if not any(field.html_name in saved for field in fields):
            return _SubmittedRow(position, is_stored=False)
        if all(_submitted_value(field, data) == _submitted_value(field, saved) for field in fields):
            return None
        was_filled = self.form(saved.dict() | {BASELINE: ""}, prefix=prefix).has_changed()
        conflict = "You have saved this row already. Save again to add another like this."
        return _SubmittedRow(position, is_stored=False, conflict=conflict if was_filled else "")

    def _renumber(self, rows: list[_SubmittedRow]) -> None:
        """Rewrite the POST so that it holds only these rows, numbered from 0 in this order."""
        data: Any = self.data
        new_positions = {str(row.position): new for new, row in enumerate(rows)}
        pattern = re.compile(rf"((?:initial-)?{re.escape(str(self.prefix))}-)([0-9]+)(-.+)")
        saved = data.page.saved = data.page.saved.copy()
        for values in (data, saved):
            matches = filter(None, map(pattern.fullmatch, list(values)))
            removed = [(match.groups(), values.pop(match.string)) for match in matches]
            for (head, position, tail), texts in removed:
                if position in new_positions:
                    values.setlist(f"{head}{new_positions[position]}{tail}", texts)
        for new_position, row in enumerate(rows):
            if not row.is_stored:
                data.pop(f"{self.add_prefix(new_position)}-{self._pk_name}", None)
            if row.conflict:
                self._conflicts[new_position] = row.conflict
        data[self.add_prefix("TOTAL_FORMS")] = str(len(rows))
        data[self.add_prefix("INITIAL_FORMS")] = str(sum(row.is_stored for row in rows))
        del self.management_form  # The cached form has the old counts.


def formset_with_merging(formset: Any) -> Any:
    """Return a subclass of a model formset whose rows are merged."""
    return type(formset.__name__, (MergingFormSet, formset), {"form": with_merging(formset.form)})
