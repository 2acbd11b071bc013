#!/usr/bin/env bash
# Installs a wheel and a git URL of the working tree, each in a new environment outside the checkout, and runs the demo.
# The dependencies are borrowed from the environment of the Python given, so that torch is not installed twice more.
set -euo pipefail
python=$1
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

git init --quiet --bare repository
snapshot() { git -C "$checkout" --git-dir "$scratch/repository" --work-tree . -c user.name=test -c user.email= "$@"; }
snapshot add --all
snapshot commit --quiet --message snapshot
git clone --quiet repository source
sources=$(cd source && find -L latentc -type f | sort)
"$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./source
rm -rf source

for what in wheels/*.whl "git+file://$scratch/repository"; do
  echo "== $what"
  "$python" -m venv --clear --without-pip env
  "$python" -m pip --python env/bin/python install --quiet --no-deps --no-compile "$what"
  installed=$(env/bin/python -c "$packages")
  diff <(echo "$sources") <(cd "$installed" && find latentc -type f | sort)
  "$python" -c "$packages" >"$installed/dependencies.pth"
  env/bin/latentc demo
done
