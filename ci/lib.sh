# shellcheck shell=bash
# What the set-up scripts share. Everything they print goes to standard error.

cache_dir=${FENCELINE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/fenceline}

say() { printf '%s\n' "$*" >&2; }

step() { say "== $((SECONDS / 60)) min $((SECONDS % 60)) s: $*"; }

die() {
  say "error: $*"
  exit 1
}

# Installs those of the Debian packages named that are missing. With --check it fails instead.
need_packages() {
  local check=
  [[ $1 != --check ]] || { check=1 && shift; }
  if ! command -v dpkg-query >/dev/null || ! command -v apt-get >/dev/null; then
    say "This is not Debian or Ubuntu. The build needs your system's versions of: $*"
    return 0
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}\n' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  [[ -z $check ]] || die "the build needs packages. As root, run: apt-get install ${missing[*]}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null ||
      die "packages are missing and there is no sudo. As root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "Installing ${missing[*]}"
  local log apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300)
  log=$(mktemp)
  # One unreachable source fails the update, yet the others may hold all that is needed.
  "${apt[@]}" update >"$log" 2>&1 </dev/null || true
  if ! "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >>"$log" 2>&1 </dev/null; then
    tail -n 20 "$log" >&2
    die "could not install the packages. As root, run: apt-get install ${missing[*]}"
  fi
  rm -f "$log"
}

conda_client() {
  command -v micromamba || command -v mamba || command -v conda
}

# need_conda_env NAME SPEC...: creates $cache_dir/NAME from conda-forge, once. Fails where there
# is no conda client or the packages cannot be had.
need_conda_env() {
  local prefix=$cache_dir/$1 client
  shift
  [[ -e $prefix/.complete ]] && return 0
  client=$(conda_client) || return 1
  mkdir -p "$cache_dir"
  (
    flock 9
    [[ -e $prefix/.complete ]] && exit 0
    say "Installing $* from conda-forge into $prefix"
    rm -rf "$prefix"
    if ! "$client" create -y -q -p "$prefix" --override-channels -c conda-forge "$@" \
      >"$prefix.log" 2>&1 </dev/null; then
      tail -n 10 "$prefix.log" >&2
      exit 1
    fi
    touch "$prefix/.complete"
  ) 9>"$prefix.lock"
}

need_libfabric_2() {
  need_conda_env libfabric-2 'libfabric>=2,<3' ||
    die "libfabric 2 comes from conda-forge. Install micromamba, mamba or conda."
}

# build_quietly TARGET...: from the checkout's root. It shows Bazel's output only after a failure.
build_quietly() {
  local log status=0
  [[ -e bazel-bin ]] || say "Building; the first time takes a few minutes."
  # Into a file, because the Bazel server would hold the caller's pipe open.
  log=$(mktemp)
  ci/bazel build "$@" >"$log" 2>&1 || status=$?
  ((status == 0)) || cat "$log" >&2
  rm -f "$log"
  ((status == 0))
}
