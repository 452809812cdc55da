#!/bin/sh
# Makes an apt repository in the directory $1, for the tests to install from inside a session. It holds
# these packages and all that they need and this host lacks. Installing them here would start services.
set -eu

packages="nginx-light postgresql redis-server sudo"

mkdir -p "$1"
destination=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# Package lists of its own, so that it needs no root and finds no stale ones.
mkdir -p lists/partial cache/archives/partial
apt_get() {
    apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache" \
        -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=true -o APT::Keep-Downloaded-Packages=true "$@"
}
apt_get update
# shellcheck disable=SC2086 # One word for each package.
apt_get install --download-only --reinstall --no-install-recommends -y $packages

rm -f "$destination"/*.deb
mv cache/archives/*.deb "$destination"
cd "$destination"
# apt would take a % in a file's name for an escape.
for file in *%*.deb; do
    [ ! -e "$file" ] || mv "$file" "$(echo "$file" | tr % _)"
done
dpkg-scanpackages . >Packages.new
mv Packages.new Packages
