#!/bin/sh
# Run as root, this lets Fairway in, as an account that has sudo. Repeating it is harmless.
set -eu
account=%%{account}
command -v sudo >/dev/null || { echo "Install sudo first." >&2; exit 1; }
(
%%{find_python}) >/dev/null || { echo "Install python3 first, in version 3.9 or later." >&2; exit 1; }
id "$account" >/dev/null 2>&1 ||
    useradd --system --create-home --home-dir "/var/lib/$account" --shell /bin/sh --password '*' "$account"

as_account() { sudo -Hu "$account" sh -ec "cd; umask 077; $1"; }
key='restrict %%{key} fairway'
echo "$key" | as_account '
    read -r key; mkdir -p .ssh
    grep -qsxF "$key" .ssh/authorized_keys || printf "\n%s\n" "$key" >>.ssh/authorized_keys'

# The controller supplies the program that runs as root, so a narrower rule would hold back nothing.
rule=/etc/sudoers.d/fairway
printf '%s\n' "Defaults:$account !requiretty, !use_pty" "$account ALL=(root) NOPASSWD: ALL" >"$rule.new"
chmod 440 "$rule.new"
visudo -cqf "$rule.new"
mv "$rule.new" "$rule"
%%{more}echo "$(hostname) is ready for: fairway node add %%{options}$account@$(hostname)"
