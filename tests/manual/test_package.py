"""What the wheel holds. tests/site/test_up.py runs a site from one."""

import email
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def files_in(*directories):
    paths = (path for name in directories for path in (ROOT / name).rglob("*"))
    return {str(p.relative_to(ROOT)) for p in paths if p.is_file() and "__pycache__" not in p.parts}


def test_the_wheel_has_every_file_its_licences_and_dependencies_that_the_pins_meet(tmp_path):
    [built] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(built) as wheel:
        about = {name for name in wheel.namelist() if ".dist-info/" in name}
        packed = set(wheel.namelist()) - about
        metadata = email.message_from_bytes(wheel.read(min(about).split("/")[0] + "/METADATA"))
    assets = {f"portal/{name}" for name in files_in("templates", "static")}
    assert packed == files_in("portal", "scheduling", "nodes") | assets

    licensed = {Path(name).parent for name in metadata.get_all("License-File")}
    assert licensed == {Path(), *(p.relative_to(ROOT) for p in ROOT.glob("static/vendor/*"))}

    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    for wanted in map(Requirement, metadata.get_all("Requires-Dist")):
        if not wanted.marker:  # Else it is an extra's.
            assert pins[canonicalize_name(wanted.name)] in wanted.specifier, wanted
