# shellcheck shell=sh
# Fetches Debian packages for a guest, whatever this host runs. It keeps its files in ./guest.

# open_archive ROOT: uses the archive that ROOT was made from, with its security updates.
open_archive() {
    mkdir -p guest/lists/partial guest/archives/partial guest/empty
    cp "$1/var/lib/dpkg/status" "$1/usr/share/keyrings/debian-archive-keyring.gpg" guest
    sed 'p; s/ bookworm /-security bookworm-security /' "$1/etc/apt/sources.list" >guest/sources.list
    guest_apt apt-get update
}

guest_apt() {
    program=$1
    shift
    "$program" -q=2 -o "Dir::State::Lists=$PWD/guest/lists" -o "Dir::State::status=$PWD/guest/status" \
        -o "Dir::Cache=$PWD/guest" -o "Dir::Etc::SourceList=$PWD/guest/sources.list" \
        -o "Dir::Etc::SourceParts=$PWD/guest/empty" -o "Dir::Etc::Trusted=$PWD/guest/debian-archive-keyring.gpg" \
        -o APT::Sandbox::User=root -o Debug::NoLocking=true -o APT::Keep-Downloaded-Packages=true \
        -o Acquire::Languages=none "$@"
}

# Puts these packages, and those that they need and the root lacks, into guest/archives.
download_with_dependencies() {
    guest_apt apt-get install --download-only --no-install-recommends -y "$@" >/dev/null
}
