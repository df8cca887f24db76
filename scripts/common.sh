# Shared by the scripts in this folder.
# shellcheck shell=sh

cd "$(dirname "$0")/.." || exit 1

# need PROGRAM:PACKAGE...  Installs the Debian package of each program that is missing.
need() {
    missing=
    for pair in "$@"; do
        command -v "${pair%%:*}" >/dev/null || missing="$missing ${pair#*:}"
    done
    [ -n "$missing" ] || return 0
    if ! command -v apt-get >/dev/null; then
        echo "Install these, or their equivalents on this system, and run $0 again:$missing" >&2
        exit 1
    fi
    echo "Installing:$missing" >&2
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    # shellcheck disable=SC2086 # one word for each package
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing >/dev/null
}

# Unpacks Debian's etcd under target/, since installing the package would also start it as a service.
need_etcd() {
    tools="$PWD/target/tools"
    PATH="$PATH:$tools/usr/bin"
    ! command -v etcd >/dev/null || return 0
    if ! command -v apt-get >/dev/null; then
        echo "Install etcd 3.4 or later, and run $0 again." >&2
        exit 1
    fi
    echo "Unpacking etcd into $tools" >&2
    mkdir -p "$tools/lists/partial"
    apt="apt-get -qq -o Dir::State::Lists=$tools/lists -o APT::Sandbox::User=$(id -un)"
    (cd "$tools" && $apt update && $apt download etcd-server && dpkg-deb --extract etcd-server_*.deb .)
}
