# Sourced by the other scripts. `use_environment [EXTRAS]` sets PYTHON to an interpreter that has vlprompt:
# the active one if it does, and otherwise that of .venv in the checkout, which it creates.

CHECKOUT="$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)"

# -I keeps the current folder off the path, where the checkout would pass for an installed package.
has_modules() { "$1" -I -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "${@:2}" 2>/dev/null; }

# A lock is a folder, since mkdir is atomic on file systems that have no flock. Its holder keeps touching a file in it,
# so a lock left by a killed run, on any machine, is known by its age.
lock() {
    local abandoned waiting=
    mkdir -p "$(dirname "$1")"
    HOLDER="$1/$HOSTNAME-$$"
    until mkdir "$1" 2>/dev/null && hold "$1"; do
        [ -w "$(dirname "$1")" ] || { echo "Cannot write to $(dirname "$1"). Activate an environment that has vlprompt." >&2; exit 2; }
        [ -n "$waiting" ] || echo "Waiting for another run to install vlprompt ($1)" >&2
        waiting=1
        abandoned="$(find "$1" -empty -mmin +2 2>/dev/null)" || true
        # Only one of the waiting runs can remove the holder's file, and only that one removes the folder.
        if [ -n "$abandoned" ] && rm -d "$abandoned" 2>/dev/null && [ "$abandoned" != "$1" ]; then
            rmdir "$1"
        fi
        sleep 1
    done
    trap unlock EXIT
    while kill -0 $$ && touch -c "$HOLDER" && sleep 10; do :; done >/dev/null 2>&1 &
    HEARTBEAT=$!
}

# While a new lock is empty, a run that has just seen an abandoned one may remove it. Any other failure would recur.
hold() {
    touch "$HOLDER" && return
    if rmdir "$1" 2>/dev/null; then exit 2; fi
    return 1
}

unlock() {
    trap - EXIT
    kill "${HEARTBEAT:-}" 2>/dev/null && wait "$HEARTBEAT" 2>/dev/null || true
    if rm "$HOLDER" 2>/dev/null; then rmdir "$(dirname "$HOLDER")"; fi
}

# With the Python that .python-version names. pyenv reads that file too, if it is called from the checkout.
make_venv() {
    local python
    python="python$(<"$CHECKOUT/.python-version")"
    (cd "$CHECKOUT" && "$python" -V) >/dev/null 2>&1 || {
        echo "vlprompt needs $python on the PATH, or an active environment that has vlprompt." >&2
        exit 2
    }
    [ -d "$1/lib/$python" ] || rm -rf "$1"/{bin,include,lib,lib64,installed-*}  # another version's
    (cd "$CHECKOUT" && "$python" -m venv "$1")
}

use_environment() {
    local extra="${1:-}"
    PYTHON="$(command -v python || command -v python3 || true)"
    if has_modules "$PYTHON" vlprompt torch ${extra:+pytest xdist ruff mypy hypothesis build onnxruntime submitit}; then
        return
    fi
    local venv="$CHECKOUT/.venv" stamp
    # The stamp is written last, so an install that was cut short, or has new requirements, is done again.
    stamp="$venv/installed-${extra:-base}-$(echo "$CHECKOUT" | cat - "$CHECKOUT"/{pyproject.toml,.python-version} | cksum | cut -d' ' -f1)"
    if [ ! -e "$stamp" ]; then
        lock "$venv/installing"
        if [ ! -e "$stamp" ]; then  # the run that held the lock may have done it
            echo "Installing vlprompt in $venv" >&2
            make_venv "$venv"
            "$venv/bin/python" -m pip install --quiet --editable "$CHECKOUT${extra:+[$extra]}" >&2
            touch "$stamp"
        fi
        unlock
    fi
    PYTHON="$venv/bin/python"
}
