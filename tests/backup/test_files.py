"""What is done with a file that is not a whole backup, and with a place that is not for one."""

import gzip
import io
import os
import random
from pathlib import Path

import pytest
from django.apps import apps
from django.db.migrations.loader import MigrationLoader

from portal.backup import BackupError, databases, file, restoring
from portal.cli.backup import _new_file, _open, _stream
from tests.backup.support import RELEASED, lines_of, packed

SAMPLE = (RELEASED / "backup-1.gz").read_bytes()


@pytest.fixture(scope="module")
def complaint():
    """Reading the migrations is slow, so it is done once."""
    models = databases.models_at(
        MigrationLoader(None), map(tuple, lines_of(SAMPLE)[0]["migrations"])
    )

    def complaint(data):
        with pytest.raises(BackupError) as caught, file.open_reader(io.BytesIO(data)) as backup:
            [list(rows) for *_, rows in restoring._tables(backup, models)]
        return str(caught.value)

    return complaint


def test_a_backup_that_is_cut_or_changed_anywhere_is_refused(complaint):
    dice = random.Random(1)
    for place in (*dice.sample(range(300, len(SAMPLE) - 1), 40), len(SAMPLE) - 1):
        assert complaint(SAMPLE[:place]) == "it is cut short"
        changed = SAMPLE[:place] + bytes([SAMPLE[place] ^ 0x55]) + SAMPLE[place + 1 :]
        assert complaint(changed).startswith(("it is damaged", "it is cut short"))
    assert "damaged" in complaint(SAMPLE * 2)


def test_a_backup_that_lacks_a_part_is_refused_though_its_checksum_is_right(complaint):
    lines = lines_of(SAMPLE)
    rows = next(n for n, line in enumerate(lines) if isinstance(line, list))
    assert complaint(packed(lines[:-1])) == "it is cut short"
    assert "other rows than were saved" in complaint(packed(lines[:rows] + lines[rows + 1 :]))
    assert "lacks the table" in complaint(packed([lines[0], {"rows": 0}]))
    assert "not as its migrations" in complaint(packed([lines[0], lines[1] | {"columns": ["x"]}]))


@pytest.mark.parametrize(
    "data", [b"", b"SQLite format 3\0", gzip.compress(b"--\n-- a dump\n" * 9, mtime=0)]
)
def test_another_kind_of_file_is_refused(complaint, data):
    assert complaint(data) == "it is not a file that `fairway backup` wrote"


def test_a_newer_backup_is_refused(complaint):
    header, *rest = lines_of(SAMPLE)
    newer = packed([{"fairway_backup": 2, "release": "9.0"}, *rest])
    assert "it has the format 2" in complaint(newer) and "install 9.0" in complaint(newer)
    header["migrations"].append(["scheduling", "9999_later"])
    refused = pytest.raises(BackupError, match=r"newer release.*scheduling\.9999_later")
    with refused, file.open_reader(io.BytesIO(packed([header, *rest]))) as backup:
        restoring.check(backup)


def test_only_a_backup_is_replaced_and_only_by_a_whole_one(tmp_path):
    (path := tmp_path / "site.backup").write_bytes(SAMPLE)
    with pytest.raises(KeyboardInterrupt), _new_file(path):
        raise KeyboardInterrupt
    assert (os.listdir(tmp_path), path.read_bytes()) == (["site.backup"], SAMPLE)
    (link := tmp_path / "latest").symlink_to(path)
    with _new_file(link) as to:
        to.write(b"other")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"other", 0o600)
    with pytest.raises(BackupError, match="is not a backup"), _new_file(path):
        pass
    with open(tmp_path / "redirected", "wb") as shells, _stream(shells.fileno()):
        assert Path(shells.name).stat().st_mode & 0o777 == 0o600
    with pytest.raises(BackupError, match="directory with 0 backups"):
        _open(str(tmp_path))


def test_every_installed_column_is_of_a_kind_that_both_databases_take_in_one_form():
    """Another kind needs a look at `databases._FROM_POSTGRESQL`."""
    models = apps.get_models(include_auto_created=True)
    kinds = {kind for model in models for kind in databases.column_types(model).values()}
    plain = {kind for kind in kinds if kind.endswith(("IntegerField", "AutoField"))}
    plain |= {"CharField", "TextField", "FloatField", databases.BYTES}
    assert kinds - plain <= databases._FROM_POSTGRESQL.keys()
