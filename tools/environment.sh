# Sourced by the tools: keeps .venv holding the package as this checkout builds it.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# A checksum of all that goes into the package. Installing nvcc changes the package too.
package_checksum() (
  cd "$root" || exit
  {
    command -v nvcc || true
    find CMakeLists.txt pyproject.toml cmake include src python -type f ! -name '*.pyc' -exec cksum {} + | sort
  } | cksum
)

# Installs the package with the given extras, unless that is what .venv already has, and puts .venv on the PATH.
# Progress goes to stderr, so that a tool's own output can be piped.
use_environment() {
  local record=$venv/installed.txt checksum extra missing=()
  checksum=$(package_checksum)
  if [[ ! -x $venv/bin/pip ]]; then
    echo "Making $venv" >&2
    "${PYTHON:-python3}" -m venv "$venv" >&2
  fi
  export PATH=$venv/bin:$PATH
  grep -qsxF "$checksum" "$record" || echo "$checksum" >"$record"
  for extra in "$@"; do
    grep -qxF "$extra" "$record" || missing+=("$extra")
  done
  ((${#missing[@]})) || return 0

  # CMake remembers that it found no compiler, so the two kinds of build each have a folder.
  local build=$root/build/package-cuda
  if ! command -v nvcc >/dev/null; then
    echo "There is no nvcc on the PATH, so the library will be CPU-only." >&2
    build=$root/build/package-cpu
  fi
  echo "Building Blocksieve and installing it with the extras: ${missing[*]}. The first time takes minutes." >&2
  SKBUILD_BUILD_DIR=$build pip install --quiet --disable-pip-version-check "${root}[$(IFS=, && echo "${missing[*]}")]" >&2
  printf '%s\n' "${missing[@]}" >>"$record"
}
