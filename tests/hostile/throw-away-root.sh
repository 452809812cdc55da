#!/bin/bash
# Usage: throw-away-root.sh EXECD EMPTY_DIRECTORY [FLAG...]
# Runs the daemon with no privilege, in a root that is in memory. Of the host it sees only /usr, read-only.
set -euo pipefail

if [ $$ != 1 ]; then
    exec unshare --mount --pid --ipc --uts --fork --kill-child "$0" "$@"
fi
binary=$1 root=$2 user=54321
shift 2

mount -t tmpfs -o size=512m,mode=755 root "$root"
cd "$root"
mkdir usr etc proc dev dev/pts run var old
mkdir -m 1777 tmp var/tmp dev/shm
install -d -o $user -g $user home state workspace
touch execd
mount --bind -o ro,nosuid /usr usr
mount --bind -o ro,nosuid "$binary" execd
for name in bin sbin lib lib64; do
    if [ -L /$name ]; then
        cp -P /$name .
    elif [ -d /$name ]; then
        mkdir $name
        mount --bind -o ro,nosuid /$name $name
    fi
done
cp -a /dev/{null,zero,full,random,urandom,tty} dev/
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
mount -t proc proc proc
pivot_root . old
umount -l /old

cd /workspace
exec setpriv --reuid=$user --regid=$user --clear-groups --no-new-privs \
    env -i PATH=/usr/bin:/bin HOME=/home /execd --init=true --upper-root=/state/execd "$@"
