#!/usr/bin/env bash
# link.sh STATIC SHARED ARCHIVE...: makes both libraries, with only the public symbols global.
# What they use of libsodium and xxHash is in them, and is local too.
set -euo pipefail
static=$1 shared=$2
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
object=$work/fenceline.o

others=()
for name in libsodium.a libxxhash.a; do
  others+=("$(c++ -print-file-name="$name")")
  [[ -f ${others[-1]} ]] && continue
  echo "error: the compiler finds no $name; install your system's static build of that library" >&2
  exit 1
done

# Without its section groups, so that a user's copy of an inline function cannot displace ours once
# that is local.
ld -r --force-group-allocation --whole-archive "$@" --no-whole-archive "${others[@]}" -o "$object"
nm --defined-only "$object" >"$work/symbols"
awk '$2 == "T" && $3 ~ /^(fl_|_ZNK?9fenceline)/ && $3 !~ /^_ZNK?9fenceline8internal/ { print $3 }' \
  "$work/symbols" >"$work/public"
# objcopy makes a weak symbol local, and not a unique one.
awk '$2 == "u" { print $3 } END { print "none" }' "$work/symbols" >"$work/unique"
objcopy --weaken-symbols="$work/unique" "$object"
objcopy --keep-global-symbols="$work/public" "$object"

ar rcsD "$static" "$object"
# It has threads and fork handlers, so it is never unloaded.
c++ -shared "$object" -o "$shared" -Wl,-soname,"${shared##*/}",-z,defs,-z,nodelete,-Bsymbolic-functions \
  -ldl -pthread
