"""Working out which rows a site file changes, without the scheduler lock, and then writing them.

Reading, comparing and validating are nearly all the work of applying a large file. Only the rows
that differ are written, and those in bulk, with the audit entries that saving them would make.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

from auditlog.models import LogEntry
from django.contrib.auth.models import User
from django.db import models

from scheduling.config import audit, cluster_config
from scheduling.config.change_signals import PARTS
from scheduling.core.errors import did_you_mean
from scheduling.db import bulk_upsert

Row = TypeVar("Row", bound=models.Model)
_IDS_PER_UPDATE = 500
_MAX_SINGLE_LOOKUPS = 30


class StagedRows(Generic[Row]):
    """The rows of one model, as they will be once the file is applied.

    `key_fields` identify a row. A key has the name of a related row in place of the row, since that
    may not be stored yet.
    """

    def __init__(self, model: type[Row], *key_fields: str) -> None:
        self._model = model
        self._key_fields = key_fields
        self._relations = [field.name for field in model._meta.concrete_fields if field.is_relation]
        self._rows: dict[Hashable, Row] = {}
        self._lookups = 0
        self._has_all_rows = False
        # For each row that differs, by its key: how it is stored, or None if it is new.
        self._stored: dict[Hashable, Row | None] = {}
        self._changed_fields: defaultdict[Hashable, set[str]] = defaultdict(set)
        self._audit_entries: list[tuple[Row, LogEntry]] = []

    def __iter__(self) -> Iterator[Row]:
        if not self._has_all_rows:
            self._has_all_rows = True
            self._read()
        return iter(self._rows.values())

    def get(self, *key_values: object) -> Row | None:
        """Return the row with this key. After a few such lookups, the whole table is read."""
        key = _key(key_values)
        is_of_new_row = any(isinstance(each, models.Model) and not each.pk for each in key_values)
        if not (key in self._rows or self._has_all_rows or is_of_new_row):
            self._lookups += 1
            self._has_all_rows = self._lookups > _MAX_SINGLE_LOOKUPS
            filters = {} if self._has_all_rows else zip(self._key_fields, key_values, strict=True)
            self._read(**dict(filters))
        return self._rows.get(key)

    def _read(self, **filters: object) -> None:
        rows = self._model._default_manager.filter(**filters)
        for row in rows.select_related(*self._relations) if self._relations else rows:
            self._rows.setdefault(_key([getattr(row, name) for name in self._key_fields]), row)

    def named(self, names: Sequence[str]) -> list[Row]:
        """Return the rows with these names, in order, or raise ValueError for an unknown name."""
        for name in names:
            if not self.get(name):
                hint = did_you_mean(name, [str(row) for row in self])
                raise ValueError(f"there is no {self._model._meta.verbose_name} {name}{hint}")
        return [self._rows[name,] for name in dict.fromkeys(names)]

    def put(self, /, *key_values: object, **values: Any) -> Row:
        """Set the values on the row with this key, or on a new row, and validate any change."""
        key = _key(key_values)
        if not (row := self.get(*key_values)):
            row = self._model(**dict(zip(self._key_fields, key_values, strict=True)))
            self._rows[key], self._stored[key] = row, None
        elif all(getattr(row, name) == self._value(name, values[name]) for name in values):
            return row
        else:
            self._stored.setdefault(key, copy.copy(row))
        for name, value in values.items():
            setattr(row, name, self._value(name, value))
        # A lone surrogate, which the API's JSON can hold, would fail only when it is written.
        json.dumps(values, default=str, ensure_ascii=False).encode()
        # The key is what is unique, and a related row is one that `named` or `put` has returned.
        row.full_clean(exclude=self._relations, validate_unique=False, validate_constraints=False)
        self._changed_fields[key].update(values)
        return row

    def _value(self, name: str, given: object) -> object:
        if given is None:  # The API's JSON has null, which TOML lacks.
            field = cast(Any, self._model._meta.get_field(name))
            return None if field.null else field.get_default()
        return given

    def finish(self) -> bool:
        """Prepare for `write`, after the last `put`. Return whether there is anything to write."""
        for key, stored in list(self._stored.items()):
            row = self._rows[key]
            if stored:
                names = self._changed_fields[key]
                names -= {name for name in names if getattr(row, name) == getattr(stored, name)}
                if not names:  # Validation has normalised the values to those that are stored.
                    del self._stored[key]
                    continue
            if not (stored and self._model is User) and (entry := audit.new_entry(stored, row)):
                self._audit_entries.append((row, entry))
        return bool(self._stored)

    def write(self) -> None:
        """Store the differences. Hold the scheduler lock, and write related models first."""
        new = [self._rows[key] for key, stored in self._stored.items() if not stored]
        bulk_upsert.write(new)
        self._update({key: self._rows[key] for key, stored in self._stored.items() if stored})
        audit.write_entries(self._audit_entries)
        if self._stored and self._model in PARTS:
            ids = (self._rows[key].pk for key in self._stored)
            cluster_config.announce_change(PARTS[self._model], ids)

    def _update(self, rows: dict[Hashable, Row]) -> None:
        """Write only the changed fields, so that whatever else has changed meanwhile stays."""
        alike: dict[str, tuple[dict[str, object], list[int]]] = {}
        for key, row in rows.items():
            names = sorted(self._changed_fields[key])
            if self._model is User:  # Saving a user also revokes sessions, where that is due.
                row.save(update_fields=names)
            else:
                values = {name: getattr(row, name) for name in names}
                alike.setdefault(repr(values), (values, []))[1].append(row.pk)
        for values, ids in alike.values():
            for first in range(0, len(ids), _IDS_PER_UPDATE):
                some = ids[first : first + _IDS_PER_UPDATE]
                self._model._default_manager.filter(pk__in=some).update(**values)


def _key(values: Sequence[object]) -> Hashable:
    return tuple(str(value) if isinstance(value, models.Model) else value for value in values)
