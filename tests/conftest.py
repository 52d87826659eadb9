"""The fixtures that start real servers, and the rules that sort tests into tiers and setups.

A test is `live` if it uses a fixture that starts a server, an agent or a browser, or has a `needs`
mark. All other tests run in this process and make up `make test-fast`.
"""

import gc
import itertools
import os
import shutil
import signal
import tempfile
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import hypothesis
import pytest

from tests.support import needs, order
from tests.support.profiles import hide_own_profile
from tests.support.servers import Postgres, Smtp
from tests.support.site import Guest, Shell, Site
from tests.support.templates import Templates

# The same examples on every run, and no failure because the machine is busy.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

# The ways to run a live site, each with the parts of the system that it needs: as a trial runs,
# and as a centre runs. A test gets DEFAULT_SETUP unless it has the mark `both_setups`.
SETUPS = {"sqlite-local": (), "postgresql-ssh": ("postgresql", "sshd")}
DEFAULT_SETUP, FALLBACK_SETUP = "postgresql-ssh", "sqlite-local"
# Every site and server comes from `world`. The agent's tests start it with `agent`.
LIVE_FIXTURES = {"world", "chromium", "agent"}
_WORLD = pytest.StashKey()
_left_out = Counter()


def pytest_addoption(parser):
    text = "fail if a test cannot run because a part of the system is missing"
    parser.addoption("--leave-nothing-out", action="store_true", help=text)
    text = "run every test of a site on both databases, and all the guest's, in each cgroup version"
    parser.addoption("--both-setups", action="store_true", help=text)


def pytest_configure(config):
    os.umask(0o022)
    # A shell has its background jobs ignore Ctrl-C, and the tests' commands would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    hide_own_profile()
    if config.getoption("leave_nothing_out"):
        if missing := [name for name in needs.PARTS if not needs.has(name)]:
            advice = "; ".join(needs.PARTS[name][1] for name in missing)
            raise pytest.UsageError(f"some tests cannot run: {advice}")


def pytest_itemcollected(item):
    if LIVE_FIXTURES.intersection(item.fixturenames) or item.get_closest_marker("needs"):
        item.add_marker("live")


@pytest.hookimpl(trylast=True)  # After -k and -m, so that only the chosen tests are reported.
def pytest_collection_modifyitems(config, items):
    """Leave out the tests that this machine cannot run, and order the rest."""
    kept, dropped = [], []
    for item in items:
        wanted = {name for mark in item.iter_markers("needs") for name in mark.args}
        wanted |= {"root"} if "guest" in item.fixturenames else set()
        wanted |= {"chromium"} if "browser" in item.fixturenames else set()
        missing = sorted(name for name in wanted if not needs.has(name))
        _left_out.update((name, item.nodeid.partition("::")[0]) for name in missing)
        (dropped if missing else kept).append(item)
    processes = getattr(config, "workerinput", {}).get("workercount")
    items[:] = order.arrange(kept, processes) if processes else kept
    config.hook.pytest_deselected(items=dropped)
    if hasattr(config, "workeroutput"):
        config.workeroutput["left_out"] = dict(_left_out)


def pytest_collection_finish():
    """As Fairway's own processes do. The collector took a ninth of the in-process tests' time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    for key, count in getattr(node, "workeroutput", {}).get("left_out", {}).items():
        _left_out[key] = count


def pytest_terminal_summary(terminalreporter):
    for part in sorted({part for part, _ in _left_out}):
        files = {file: count for (name, file), count in _left_out.items() if name == part}
        terminalreporter.section(f"{sum(files.values())} tests left out: {needs.PARTS[part][1]}")
        terminalreporter.line(", ".join(f"{file} ({count})" for file, count in files.items()))


class World:
    """What the tests of one process share, each part made when it is first wanted."""

    def __init__(self, stack, shared=None):
        self.stack = stack
        # Not pytest's own temporary directory, which other users cannot enter.
        self.root = Path(tempfile.mkdtemp(prefix="fairway-")).resolve()
        self.root.chmod(0o755)
        stack.callback(shutil.rmtree, self.root, ignore_errors=True)
        self._numbers, self._parts = itertools.count(), {}
        self._templates, self._scopes = Templates(self, shared or self.directory()), []

    def path(self):
        return self.root / str(next(self._numbers))

    def directory(self):
        (path := self.path()).mkdir()
        return path

    def once(self, name, make, close, within=""):
        """A part that only the tests `within` a file or directory use is closed after them."""
        if name not in self._parts:
            part, own = make(), self.stack.enter_context(ExitStack())
            self._parts[name] = part
            own.callback(self._parts.pop, name)
            own.callback(getattr(part, close))
            self._scopes.append((within, own))
        return self._parts[name]

    def leave_for(self, path):
        """Even an idle site takes a hundredth of a core."""
        for within, own in reversed(self._scopes):
            if within and not path.is_relative_to(within):
                own.close()

    def new_site(self, setup, smtp=None, from_nothing=False):
        """Only one that starts `from_nothing` runs the migrations itself."""
        url, fill = "", self._templates.fill_sqlite
        if not setup.startswith("sqlite"):
            postgres = self.once("postgres", lambda: Postgres(self.path(), durable=False), "stop")
            url, fill = postgres.new_database(), partial(self._templates.fill_postgresql, postgres)
        return Site(self.path(), url, smtp, None if from_nothing else fill)

    def guest(self):
        return self.once("guest", lambda: Guest(self.path()), "remove")

    def centre(self, setup):
        def start():
            text = (Path(__file__).parent / "support" / "centre.toml").read_text()
            text += f'[[users]]\nname = "{guest.name}"\n' if guest else ""
            site = self.new_site(setup, smtp)
            return site.up(text.replace("\nNODE\n", "\n" + site.node_keys(ssh="ssh" in setup)))

        guest = self.guest() if needs.has("root") else None
        smtp = self.once(f"smtp {setup}", lambda: Smtp().start(), "stop")
        return self.once(setup, start, "close")


@pytest.fixture(scope="session")
def world(request, tmp_path_factory):
    is_one_of_several = hasattr(request.config, "workerinput")
    with ExitStack() as stack:
        shared = tmp_path_factory.getbasetemp().parent if is_one_of_several else None
        request.config.stash[_WORLD] = world = World(stack, shared)
        yield world


@pytest.fixture(scope="module", autouse=True)
def _close_unused_parts(request):
    # Asking for the `world` fixture here would make every test a live one.
    if world := request.config.stash.get(_WORLD, None):
        world.leave_for(request.path)


def pytest_generate_tests(metafunc):
    """Choose the setups of a test that uses `setup`, as every user of the shared site does."""
    if "setup" not in metafunc.fixturenames:
        return
    is_marked = metafunc.definition.get_closest_marker("both_setups")
    if is_marked or metafunc.config.getoption("both_setups"):
        names = list(SETUPS)
    elif all(map(needs.has, SETUPS[DEFAULT_SETUP])):
        names = [DEFAULT_SETUP]
    else:
        names = [FALLBACK_SETUP]
    setups = [pytest.param(name, marks=pytest.mark.needs(*SETUPS[name])) for name in names]
    metafunc.parametrize("setup", setups)


@pytest.fixture
def site(world, setup):
    """The shared site of support/centre.toml, with no job in it."""
    site = world.centre(setup)
    logged = site.log().count("Traceback")
    site.smtp.messages.clear()
    yield site
    site.clear()
    assert site.log().count("Traceback") == logged, site.log()


@pytest.fixture
def sh(world, site):
    """The shell of the site's admin."""
    return Shell(site, world.directory())


@pytest.fixture
def guest(world, site):
    """The shell of an ordinary user."""
    return Shell(site, world.directory(), world.guest().name)


@pytest.fixture
def new_site(world):
    """Makes sites of the test's own, not yet started."""
    with ExitStack() as stack:

        def make(setup="sqlite-local", smtp=None, from_nothing=False):
            site = world.new_site(setup, smtp, from_nothing)
            stack.callback(site.close)
            return site

        yield make
