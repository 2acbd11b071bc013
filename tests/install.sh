#!/usr/bin/env bash
# Installs a wheel and a git URL of the last commit, each in a new environment outside the checkout, and runs the demo.
# The dependencies are borrowed from the environment of the Python given, so that torch is not installed twice more.
set -euo pipefail
python=$1
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

mkdir source
git -C "$checkout" archive HEAD | tar -x -C source
sources=$(cd source && find -L latentc -type f | sort)
"$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./source
rm -r source

for what in wheels/*.whl "git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)"; do
  echo "== $what"
  "$python" -m venv --clear --without-pip env
  "$python" -m pip --python env/bin/python install --quiet --no-deps --no-compile "$what"
  installed=$(env/bin/python -c "$packages")
  diff <(echo "$sources") <(cd "$installed" && find latentc -type f | sort)
  "$python" -c "$packages" >"$installed/dependencies.pth"
  env/bin/latentc demo
done
