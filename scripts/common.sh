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

tools="$PWD/target/tools"
PATH="$PATH:/usr/sbin:$tools/usr/bin"

# unpack PROGRAM:PACKAGE  Unpacks a Debian package under target/ if the program is missing. Installing a server's
# package would also start it as a service.
unpack() {
    package=${1##*:}
    ! command -v "${1%:*}" >/dev/null || return 0
    if ! command -v apt-get >/dev/null; then
        echo "Provide ${1%:*}, as in Debian's $package, and run $0 again." >&2
        exit 1
    fi
    echo "Unpacking $package into $tools" >&2
    mkdir -p "$tools/lists/partial" "$tools/usr/bin"
    ln -sfn usr/bin "$tools/bin"
    apt="apt-get -qq -o Dir::State::Lists=$tools/lists -o Dir::Cache=$tools/lists -o APT::Sandbox::User=$(id -un)"
    (cd "$tools" && $apt update && $apt download "$package")
    dpkg-deb --fsys-tarfile "$tools/$package"_*.deb | tar --extract --keep-directory-symlink --directory "$tools"
}

# What fault campaigns need besides root: a file system to cut the power of, and a clock for each process.
prepare_campaigns() {
    need mkfs.ext4:e2fsprogs mount:mount
    unpack etcd:etcd-server
    library="$tools/usr/lib/$(uname -m)-linux-gnu/faketime/libfaketimeMT.so.1"
    [ -e "${FAKETIME_LIBRARY:-$library}" ] || unpack "$library:libfaketime"
    export FAKETIME_LIBRARY="${FAKETIME_LIBRARY:-$library}"
}

# Test images hold this one file, so a busybox that is not static will not do.
prepare_images() {
    unpack "$tools/bin/busybox:busybox-static"
    export BUSYBOX="$tools/bin/busybox"
}

export LAST_RELEASE=2c85301

# build_commit COMMIT  Builds that commit's binary under target/, once, and leaves its path in $earlier.
build_commit() {
    commit=$(git rev-parse --verify "$1^{commit}")
    builds="$PWD/target/earlier"
    earlier="$builds/$commit"
    [ ! -x "$earlier" ] || return 0
    rm -rf "$builds/source"
    mkdir -p "$builds/source"
    git archive "$commit" | tar --extract --touch --directory "$builds/source"
    (cd "$builds/source" && cargo build --release --locked --target-dir ../target --bin drover)
    cp "$builds/target/release/drover" "$earlier"
}

# from_conda NAME PACKAGE  Installs a package of conda-forge under target/tools/NAME, if there is a tool for that.
from_conda() {
    [ ! -d "$tools/$1/bin" ] || return 0
    if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
        echo "Without micromamba, mamba or conda, $2 cannot be installed." >&2
        return 0
    fi
    echo "Installing $2 into $tools/$1" >&2
    "$conda" create --quiet --yes --prefix "$tools/$1" --override-channels --channel conda-forge "$2" >/dev/null
}

# python_environment FILE...  Installs the packages that these files require under target/tools/python.
python_environment() {
    ! cat "$@" | cmp -s - "$tools/python/required" || return 0
    python3 -c 'import ensurepip' 2>/dev/null || need ensurepip:python3-venv
    echo "Installing the packages of $* into $tools/python" >&2
    python3 -m venv --clear "$tools/python"
    cat "$@" >"$tools/python/wanted"
    "$tools/python/bin/pip" install --quiet --disable-pip-version-check --requirement "$tools/python/wanted"
    mv "$tools/python/wanted" "$tools/python/required"
}
