#!/usr/bin/env bash
# Unpacks the source of the latest release into FOLDER, from this checkout's git history.
# If the history lacks that commit, it says so and exits with 3.
#
#   release.sh FOLDER
set -euo pipefail
COMMIT=9d8be7d38c6ef0c9052eb7c45da340a41d8c4702
ROOT=$(cd "$(dirname "$0")/../.." && pwd)

if ! git -C "$ROOT" cat-file -e "$COMMIT^{commit}" 2>/dev/null; then
  echo "git cannot find the released commit ${COMMIT:0:7} in this checkout;" \
    "use a full clone, or run 'git fetch --unshallow'" >&2
  exit 3
fi
mkdir -p "$1"
git -C "$ROOT" archive $COMMIT charts operator worker | tar -x -C "$1"
