# Sourced by the other scripts. `use_environment [EXTRAS]` sets PYTHON to an interpreter that has vlprompt:
# the active one if it does, and otherwise that of .venv in the checkout, which it creates.

CHECKOUT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"

# -I keeps the current folder off the path, where the checkout would pass for an installed package.
has_modules() { "$1" -I -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' "${@:2}" 2>/dev/null; }

use_environment() {
    local extra="${1:-}"
    PYTHON="$(command -v python || command -v python3)" || { echo "vlprompt needs Python 3.11 or later." >&2; exit 2; }
    if has_modules "$PYTHON" vlprompt torch ${extra:+pytest xdist ruff mypy hypothesis build onnxruntime submitit}; then
        return
    fi
    local venv="$CHECKOUT/.venv" stamp
    # The stamp is written last, so an install that was cut short, or has new requirements, is done again.
    stamp="$venv/installed-${extra:-base}-$(echo "$CHECKOUT" | cat - "$CHECKOUT/pyproject.toml" | cksum | cut -d' ' -f1)"
    if [ ! -e "$stamp" ]; then
        echo "Installing vlprompt in $venv" >&2
        "$(command -v python3 || echo "$PYTHON")" -m venv "$venv"
        "$venv/bin/python" -m pip install --quiet --editable "$CHECKOUT${extra:+[$extra]}" >&2
        touch "$stamp"
    fi
    PYTHON="$venv/bin/python"
}
