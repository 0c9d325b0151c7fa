#!/bin/sh
# Says what this machine lacks to build the stand-in, and fails if it lacks anything.
missing=
[ "$(uname -sm)" = "Linux x86_64" ] || missing="$missing, Linux on x86-64"
gcc_version=$("${CXX:-c++}" -dumpversion 2>/dev/null | cut -d. -f1)
[ "${gcc_version:-0}" -ge 12 ] || missing="$missing, g++ 12 or newer"
command -v nm >/dev/null || missing="$missing, binutils"
[ -z "$missing" ] || { echo "The GPU stand-in needs: ${missing#, }" >&2; exit 1; }
