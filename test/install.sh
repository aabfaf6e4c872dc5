#!/usr/bin/env bash
# Installs fuser as a user would, from a wheel and from a git URL, and runs it outside the checkout.
# Both are made from the last commit.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${1:-python3}" -m venv "$scratch/venv"
cd "$scratch"
export PATH="$scratch/venv/bin:$PATH"
unset PYTHONPATH

try() {
  python "$checkout/examples/demo.py" | tail -n 1
  fuser-opt "$checkout/examples/softmax.mlir" -t cuda | grep __global__
  fuser-run "$checkout/examples/softmax.mlir" --check | tail -n 1
}

git clone --quiet "$checkout" source
pip wheel --quiet --no-deps --wheel-dir wheels ./source
rm -rf source
pip install --quiet wheels/fuser-*.whl
try
pip uninstall --quiet --yes fuser
pip install --quiet "git+file://$checkout"
try
