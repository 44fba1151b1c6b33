# shellcheck shell=sh
# Sourced by the scripts beside it, which set $root to the checkout.

venv="${root:?}/.venv"

fail() {
    echo "error: $*" >&2
    exit 1
}

is_supported() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' >/dev/null 2>&1
}

find_python() {
    for python in "${PYTHON:-python3}" python3.13 python3.12 python3.11; do
        is_supported "$python" && return
        [ -z "${PYTHON:-}" ] || break
    done
    found=$("${PYTHON:-python3}" --version 2>&1) || found="missing"
    fail "jaxmc needs Python 3.11 or newer, and ${PYTHON:-python3} is $found." \
        "Install one, or name it: PYTHON=/path/to/python3.11 $0"
}

# Usage: ensure_installed base|dev
# The stamp is written last, so an interrupted install is repeated. It holds the checkout's path,
# which the editable install depends on, and the pyproject.toml that was installed.
ensure_installed() {
    wanted="$root $(cksum <"$root/pyproject.toml")"
    stamp="$venv/jaxmc-installed"
    if [ -x "$venv/bin/python" ] && [ -f "$stamp" ]; then
        read -r installed <"$stamp" || true
        case "$installed" in "$wanted dev" | "$wanted $1") return ;; esac
    fi

    rm -f "$stamp"
    if ! is_supported "$venv/bin/python" || ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        find_python
        echo "Creating $venv" >&2
        "$python" -m venv --clear "$venv" >&2 ||
            fail "could not create $venv (on Debian and Ubuntu, install python3-venv)."
    fi
    echo "Installing jaxmc and its dependencies into $venv" >&2
    extras=""
    [ "$1" = base ] || extras="[$1]"
    # pip killed in the middle of a package can leave it listed but incomplete.
    repair=""
    [ ! -e "$stamp.partial" ] || repair="--ignore-installed"
    : >"$stamp.partial"
    (cd "$root" && "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
        ${repair:+"$repair"} --editable ".$extras" >&2) ||
        fail "the install failed; run this command again to retry."
    echo "$wanted $1" >"$stamp.partial"
    mv "$stamp.partial" "$stamp"
}
