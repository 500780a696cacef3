# shellcheck shell=sh
# Gets from the machine's own Python, 3.9 or newer, to the locked one. Source it with $checkout set.
build=$checkout/build
locks=$checkout/packaging/locks

fail() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# fingerprint FILE...: what a folder was made from. A virtual environment cannot move, so the path counts too.
fingerprint() { { echo "$checkout"; cat "$@"; } | sha256sum; }
is_current() { [ "$(cat "$1/made-from" 2>/dev/null)" = "$2" ]; }

# make_venv PYTHON FOLDER LOCK
make_venv() {
    "$1" -I -m venv --clear "$2" >/dev/null ||
        fail "$1 cannot make a virtual environment. On Debian and Ubuntu, run: apt-get install python3-venv"
    "$2/bin/python" -I -m pip install --quiet --disable-pip-version-check --no-compile \
        --require-hashes --only-binary :all: --no-deps --requirement "$3" ||
        fail "pip could not install $3. Check the network and pip's index."
}

# Makes $build/python. Two builds may start at once, so this locks descriptor 9, which the caller closes.
fetch_python() {
    mkdir -p "$build"
    [ -w "$build" ] || fail "$build belongs to another user. Remove it with sudo, and try again."
    exec 9<"$build"
    flock 9
    python_from=$(fingerprint "$locks/conda.json")
    is_current "$build/python" "$python_from" && return

    own=${PYTHON:-python3}
    "$own" -c 'import sys; sys.exit(sys.version_info < (3, 9))' ||
        fail "this needs Python 3.9 or newer to start from. Install one, and name it: PYTHON=python3.9"
    echo "Fetching the locked Python into $build/python." >&2
    rm -rf "$build/python"
    make_venv "$own" "$build/bootstrap" "$locks/bootstrap.txt"
    (cd "$checkout/packaging" && "$build/bootstrap/bin/python" -E -B -m builder.conda "$build/python")
    rm -rf "$build/bootstrap"
    echo "$python_from" >"$build/python/made-from"
}

# run_builder MODULE ARGUMENT...
run_builder() {
    fetch_python
    tools_from=$(fingerprint "$locks/conda.json" "$locks/tools.txt")
    if ! is_current "$build/tools" "$tools_from"; then
        make_venv "$build/python/bin/python3" "$build/tools" "$locks/tools.txt"
        echo "$tools_from" >"$build/tools/made-from"
    fi
    exec 9<&-
    unset PYTHONHOME PYTHONDONTWRITEBYTECODE
    PYTHONPATH=$checkout/packaging:$checkout exec "$build/tools/bin/python" -P -m "$@"
}
