#!/usr/bin/env bash
# Lints, checks types and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/environment.sh"
use_environment dev,onnx,slurm
cd "$CHECKOUT"
"$PYTHON" -m ruff check .
"$PYTHON" -m ruff format --check .
"$PYTHON" -m mypy
# The tiny model gains little from threads, so each core gets a process. Those on real weights take 3 GB each.
OMP_NUM_THREADS=1 "$PYTHON" -m pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal "$@"
