#!/bin/sh
# Puts Debian's prometheus and promtool into the directory $1, for the tests. Installing the
# package instead would add a user and start a service.
set -eu

destination=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# Package lists of its own, so that it needs no root and finds no stale ones.
mkdir -p lists/partial cache
apt_get() {
    apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache" \
        -o "APT::Sandbox::User=$(id -un)" "$@"
}
apt_get update

# Since Debian 13, promtool has a package of its own.
for program in prometheus promtool; do
    if [ ! -e "root/usr/bin/$program" ]; then
        apt_get download "$program"
        dpkg-deb --extract "$program"_*.deb root
    fi
    install "root/usr/bin/$program" "$destination"
done
