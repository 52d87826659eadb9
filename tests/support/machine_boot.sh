#!/bin/sh
# The first process of a test machine, in new namespaces: see machines.py.
set -eu
name=$1 lower=$2 place=$3 withheld=$4 prepare=$5
shift 5
hostname "$name"
mount -t tmpfs -o mode=755 tmpfs "$place"
cd "$place"
mkdir upper work root
mount -t overlay -o "lowerdir=$lower,upperdir=upper,workdir=work" overlay root

new() { mount --mkdir -t "$1" -o "$3" "$1" "root$2"; }
new proc /proc nosuid
mount --bind -o ro root/proc/sys root/proc/sys
new sysfs /sys ro
new tmpfs /dev mode=755
new tmpfs /dev/shm mode=1777
new devpts /dev/pts newinstance,ptmxmode=666,mode=620,gid=5
new tmpfs /run mode=755
new tmpfs /tmp mode=1777
ln -s pts/ptmx root/dev/ptmx
for device in null zero full random urandom tty; do
    touch "root/dev/$device"
    mount --bind "/dev/$device" "root/dev/$device"
done
[ -e /sys/fs/cgroup/cgroup.controllers ] || new tmpfs /sys/fs/cgroup mode=755
grep -E '^\S+ /sys/fs/cgroup\S* cgroup2? ' /proc/mounts | while read -r _ path kind options _; do
    new "$kind" "$path" "$options"
done
while [ $# -gt 0 ]; do
    [ -e "root$1" ] || mkdir -p "root$1"
    mount --bind "$2" "root$1"
    shift 2
done

cd root
pivot_root . .
umount --lazy .
cd /

# Of what would start at boot, only the journal, the temporary files and logins stay.
rm -rf /etc/systemd/system/*.wants /etc/rc?.d /etc/fstab /etc/machine-id /var/log/journal
rm -rf /lib/systemd/system/*.target.wants /lib/systemd/system-generators/systemd-*
systemctl --root=/ --quiet add-wants sysinit.target systemd-journald systemd-tmpfiles-setup
systemctl --root=/ --quiet add-wants multi-user.target ssh systemd-user-sessions
systemd-id128 new >/etc/machine-id
echo "$name" >/etc/hostname
sh -ec "$prepare"
exec setpriv --bounding-set="$withheld" env container=test /lib/systemd/systemd --unit=multi-user.target
