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

  # CMake remembers the compiler that it found, so the two kinds of build each have a folder.
  local build=$root/build/package-cuda
  if ! command -v nvcc >/dev/null; then
    echo "There is no nvcc on the PATH, so the library will be CPU-only." >&2
    build=$root/build/package-cpu
    local -x SKBUILD_CMAKE_DEFINE=BLOCKSIEVE_CUDA=OFF
  fi
  echo "Building Blocksieve and installing it with the extras: ${missing[*]}. The first time takes minutes." >&2
  SKBUILD_BUILD_DIR=$build pip install --quiet --disable-pip-version-check "${root}[$(IFS=, && echo "${missing[*]}")]" >&2
  printf '%s\n' "${missing[@]}" >>"$record"
}

# conda_folder NAME PACKAGES...: prints the folder under build/ that holds these packages of conda-forge.
conda_folder() {
  local prefix=$root/build/$1 packages=("${@:2}")
  if ! grep -qsxF "${packages[*]}" "$prefix/installed.txt"; then
    if ! command -v micromamba >/dev/null; then
      echo "$0: micromamba is needed to install ${packages[*]}, and is not on the PATH" >&2
      return 1
    fi
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${packages[@]}" >&2 ||
      return
    echo "${packages[*]}" >"$prefix/installed.txt"
  fi
  echo "$prefix"
}

# Puts on the PATH what makes and mends wheels, in an environment that does not have Blocksieve.
use_release_tools() {
  local tools=$root/build/release-tools
  [[ -x $tools/bin/pip ]] || "${PYTHON:-python3}" -m venv "$tools"
  export PATH=$tools/bin:$PATH
  pip install --quiet --disable-pip-version-check auditwheel build cmake patchelf pytest pytest-timeout wheel
}

# Moves to a new folder that goes when the tool ends, where nothing of the checkout's package can be imported.
enter_scratch_folder() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" || exit
  unset BLOCKSIEVE_LIBRARY PYTHONPATH
}

# tests/conftest.py needs torch.
pytest_without_torch() { pytest --quiet --noconftest "$@"; }
