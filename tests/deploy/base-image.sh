#!/bin/sh
# Run inside a rig. Imports `base`, a stand-in for python:slim: Debian's Python, pip, and /wheels as the index.
set -eu
root=$(mktemp -d)
mkdir -p "$root/usr/bin" "$root/usr/lib/python3/dist-packages" "$root/etc"
mkdir -m 1777 "$root/tmp"
ln -s usr/bin usr/lib "$root"

python=$(readlink -f /usr/bin/python3)
library=/usr/lib/${python##*/}
cp -a --parents /usr/bin/python3 "$python" "$library" "$root"
cp -a /etc/python3* "$root/etc"
{ ldd "$python" "$library"/lib-dynload/*.so /usr/bin/apt-get | grep -o '/[^ ]*\.so[^ ]* '
  ls /lib/*/libpthread.so.0 /lib/*/libdl.so.2 /lib/*/librt.so.1
} | sort -u | xargs cp -L --parents -t "$root"
cp /bin/busybox "$root/usr/bin"
for applet in sh sleep mount uname; do ln -s busybox "$root/usr/bin/$applet"; done

cp -r /wheels "$root"
python3 -m zipfile -e /wheels/pip-*.whl "$root/usr/lib/python3/dist-packages"
printf '[global]\nno-index = true\nfind-links = /wheels\n' >"$root/etc/pip.conf"
tar -C "$root" -c . | docker import - base
rm -rf "$root"
