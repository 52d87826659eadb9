#!/bin/sh
# Fairway's commands, as its service account and with the site's settings.
set -- FAIRWAY_SETTINGS=%%{settings} %%{python} -I -m portal "$@"
[ "$(id -un)" != %%{account} ] || exec env "$@"
exec sudo -u %%{account} env SUDO_USER="${SUDO_USER:-$(id -un)}" "$@"
