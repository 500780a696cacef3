#!/bin/sh
# PID 1 of a new rig: assembles its root, moves into it and becomes its init.
# Usage: boot.sh MOUNT_POINT LAYER[:LAYER...] "V1_HIERARCHY..." [HOST_FOLDER RIG_FOLDER]...
# With no v1 hierarchy it mounts cgroup v2 and starts systemd.
set -eu
[ $$ = 1 ] || { echo "boot.sh runs only as PID 1 of new namespaces" >&2; exit 1; }
stage=$1 layers=$2 hierarchies=$3
shift 3
umask 022

tmpfs() { mkdir -p "$1" && mount -t tmpfs -o mode="${2:-755}" tmpfs "$1"; }

tmpfs "$stage"
cd "$stage"
mkdir upper work root
mount -t overlay -o "lowerdir=$layers,upperdir=$stage/upper,workdir=$stage/work" overlay root
cd root

for folder in dev run var/lib/docker var/lib/containerd var/lib/containers; do tmpfs $folder; done
tmpfs dev/shm 1777
mkdir dev/pts
mount -t devpts -o newinstance,ptmxmode=666,mode=620,gid=5 devpts dev/pts
for node in null:1:3 zero:1:5 full:1:7 random:1:8 urandom:1:9 tty:5:0; do
    number=${node#*:}
    mknod -m 666 "dev/${node%%:*}" c "${number%:*}" "${number#*:}"
done
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr

# The kernel's settings are the host's too.
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys

# Room for the driver stand-in. A real driver on the host stays out of sight.
mkdir -p run/rig/driver
grep -v nvidia proc/devices >run/rig/devices
mount --bind run/rig/devices proc/devices
cat proc/misc >run/rig/misc
mount --bind run/rig/misc proc/misc
mount --bind run/rig/driver proc/driver

if [ -n "$hierarchies" ]; then
    tmpfs sys/fs/cgroup
    for hierarchy in $hierarchies; do
        mkdir "sys/fs/cgroup/$hierarchy"
        mount -t cgroup -o "$hierarchy" cgroup "sys/fs/cgroup/$hierarchy"
    done
else
    mount -t cgroup2 cgroup2 sys/fs/cgroup
fi

while [ $# -gt 0 ]; do
    mkdir -p "./$2"
    mount --bind "$1" "./$2"
    shift 2
done

pivot_root . mnt
cd /
umount -l /mnt
mount --make-rshared /
hostname rig
# The root has copies of these from the host that built it.
echo rig >/etc/hostname
echo "127.0.0.1 localhost rig" >/etc/hosts
: >/etc/resolv.conf
ip link set lo up
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id

# Nothing starts by itself but D-Bus and the journal.
rm -rf /etc/systemd/system/*.wants /lib/systemd/system/*.wants /lib/systemd/system-generators
ln -s /dev/null /etc/systemd/system/systemd-journald-audit.socket
for target in sysinit basic; do
    printf '[Unit]\nDefaultDependencies=no\n' >/etc/systemd/system/$target.target
done
printf '[Unit]\nWants=dbus.service systemd-journald.service\n' >/etc/systemd/system/rig.target

echo booted
exec </dev/null >/dev/null 2>&1
[ -n "$hierarchies" ] || exec env container=rig /lib/systemd/systemd --unit=rig.target
# Waiting is what reaps orphans.
while :; do sleep infinity & wait; done
