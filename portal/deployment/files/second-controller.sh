#!/bin/sh
# Run as root, this makes a host a controller of %%{url}. It holds the site's secrets: keep no copy.
set -eu
(umask 022 && mkdir -p /etc/fairway)
umask 077
[ -e %%{settings} ] || printf %s %%{settings_text} >%%{settings}
%%{python} -I -m portal deploy controller --url %%{url} --account %%{account} --home %%{home}

keep() {
    sudo -u %%{account} sh -ec 'umask 077; mkdir -p "${1%/*}"; cat >"$1.new"; mv "$1.new" "$1"' sh "$1"
}
printf %s %%{secret} | keep %%{home}/private/secret
printf %s %%{ssh_key} | keep %%{home}/private/ssh_key
