#!/usr/bin/env bash
# The paper's grid, then its tables and figures. See --help, and docs/reproducing.md.
set -euo pipefail
root=$(dirname "$(readlink -f "$0")")
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python}" -m tools.grid "$@"
