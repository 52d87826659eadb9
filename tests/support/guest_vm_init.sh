#!/busybox sh
# The guest's first process. It makes a root in memory around the host's /usr, then becomes systemd.
set -e
/busybox mkdir -p /bin /proc /new
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin

# In the order of their dependencies. One that is not here is built into the kernel.
for module in virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci \
    rng-core virtio-rng failover net_failover virtio_net netfs fscache 9pnet 9pnet_virtio 9p \
    crc32c_generic libcrc32c nfnetlink nf_tables \
    unix_diag inet_diag tcp_diag udp_diag raw_diag netlink_diag af_packet_diag; do
    [ ! -e "/modules/$module.ko" ] || insmod "/modules/$module.ko"
done
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0

mount -t tmpfs -o mode=755 root /new
cp -a /files/. /new
cd /new
shared=$(cat /shared-path)
mkdir -p usr dev proc sys run root home/ada var/lib var/spool tmp var/tmp ".$shared"
chown 1000:1000 home/ada
chmod 1777 tmp var/tmp
ln -s /run var/run
for name in bin sbin lib lib64; do ln -s "usr/$name" "$name"; done
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,ro,cache=loose usr usr
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 shared ".$shared"
# Hide what the host would start at boot, and what it has added to Debian.
for directory in usr/local usr/lib/systemd/*/*.wants usr/lib/systemd/*-generators; do
    [ ! -d "$directory" ] || mount -t tmpfs -o mode=755 nothing "$directory"
done
exec switch_root /new /usr/lib/systemd/systemd
