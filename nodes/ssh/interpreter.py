"""Shell code that finds a node's Python: `python3` if new enough, or the newest `python3.N`."""

import shlex

MIN_VERSION = (3, 9)
_NAMES = " ".join(["python3", *(f"python3.{minor}" for minor in range(20, MIN_VERSION[1] - 1, -1))])
# Prints the interpreter's path, or fails.
FIND = f"""\
for name in {_NAMES}; do
    "$name" -IS -c 'import sys; sys.exit(sys.version_info < {MIN_VERSION})' >/dev/null 2>&1 &&
        command -v "$name" && exit
done </dev/null
exit 1
"""
# Sets $python. If no version is new enough, running `python3` will show what is wrong.
CHOOSE = f"python=$({FIND}) || python=python3\n"
# Root searches its own PATH, which sudo sets, before the login's PATH.
_FIND_AS_ROOT = shlex.quote(f"PATH=$PATH:$1\n{FIND}")
# Runs `python -c "$@"`, as root if the login may use sudo without a password.
RUN_AS_ROOT_IF_ALLOWED = f"""\
uid=$(id -u)
if [ "$uid" != 0 ] && python=$(sudo -n env sh -c {_FIND_AS_ROOT} sh "$PATH" </dev/null 2>/dev/null)
then
    exec sudo -n env FAIRWAY_LOGIN_UID="$uid" "$python" -IS -c "$@"
fi
{CHOOSE}exec "$python" -IS -c "$@"
"""
