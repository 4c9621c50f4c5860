#!/bin/sh
# Puts the release that lies beside this script over the vendor's files.
# usage: sh apply.sh [ROOT]    ROOT is the folder that stands for /
set -eu
umask 022
here=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
CDPATH='' cd -- "${1:-/}"

# Prints the files of a list of checksums that have this verdict, OK or FAILED.
listed() {
    if [ -s "$here/$1" ]; then
        LC_ALL=C sha256sum -c "$here/$1" 2>/dev/null | sed -n "s/: $2[a-z ]*\$//p"
    fi
}

# Prints the files that are as the release wants them already.
applied() {
    listed SHA256SUMS OK
    while IFS= read -r path; do
        [ -f "$path" ] || printf '%s\n' "$path"
    done <"$here/deleted.txt"
}

refuse() {
    printf '%s\n' "$1" >&2
    printf '%s\n' "$2" | sed -n '1,20s|^|  /|p' >&2
    exit 1
}

drop_bytecode() {
    case $1 in */*.py) ;; *) return 0 ;; esac
    name=${1##*/}
    for cached in "${1%/*}/__pycache__/${name%.py}".*.pyc; do
        [ ! -e "$cached" ] || rm -f -- "$cached"
    done
}

sha256sum </dev/null >/dev/null
gzip -t "$here/overlay.tar.gz"

# A file must be the vendor's, or be as an earlier run of this script has left it.
foreign=$({ applied | sed p; listed originals.sha256 FAILED; } | LC_ALL=C sort | LC_ALL=C uniq -u)
[ -z "$foreign" ] || refuse "Nothing was changed: these files are not those that the release was made from. Use the node's own image. If something was installed or patched on the node by hand, export from a fresh node or container." "$foreign"

while IFS= read -r path; do
    [ -d "$path" ] || rm -f -- "$path"
    drop_bytecode "$path"
    # An empty folder would stay importable. One that still has files stays, and rmdir says so.
    rmdir -- "${path%/*}/__pycache__" 2>/dev/null || true
    rmdir -p -- "${path%/*}" 2>/dev/null || true
done <"$here/deleted.txt"

tar -x -z -o -p -f "$here/overlay.tar.gz"
while IFS= read -r line; do
    drop_bytecode "${line#*  }"
done <"$here/SHA256SUMS"

wrong=$(listed SHA256SUMS FAILED)
[ -z "$wrong" ] || refuse "These files are not the release's after unpacking. Export it again." "$wrong"
echo "The release's files are in place."
