#!/usr/bin/env bash
# Builds the images that the cluster tests use, with no registry, and loads them into the test bed.
#
#   localhost/rankwise/python:test  this machine's distribution with python3, for python:3.11-slim
#   localhost/rankwise/torch:test   that with .venv's PyTorch, for pytorch/pytorch
#   the operator and example images, from the real Containerfiles over those two
set -euo pipefail
cd "$(dirname "$0")/../.."
export BUILDAH_ISOLATION=chroot
REGISTRY=localhost/rankwise
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

exists() { buildah inspect --type image "$1" >/dev/null 2>&1; }

python_image() {
  local container
  cat /etc/apt/sources.list /etc/apt/sources.list.d/*.list 2>/dev/null | grep '^deb' >"$scratch/sources" ||
    sed -s '$G' /etc/apt/sources.list.d/*.sources >"$scratch/sources"
  mmdebstrap --quiet --variant=essential --include=python3-venv,python-is-python3,libstdc++6,libgomp1 \
    "" "$scratch/root.tar" - <"$scratch/sources"
  container=$(buildah from scratch)
  buildah add -q "$container" "$scratch/root.tar" /
  # So that pip trusts whatever this machine trusts, such as a proxy.
  buildah copy -q "$container" /etc/ssl/certs/ca-certificates.crt /etc/host-ca.crt
  buildah config --env PATH=/usr/local/bin:/usr/bin:/bin --env PIP_CERT=/etc/host-ca.crt "$container"
  buildah commit -q --rm "$container" $REGISTRY/python:test >/dev/null
}

torch_image() { # NAME
  local container site
  container=$(buildah from $REGISTRY/python:test)
  site=$(buildah run "$container" python3 -c 'import site; print(site.getsitepackages()[0])')
  [[ $site == */$python/* ]] || { echo "make .venv with /usr/bin/python3's version, not $python" >&2; exit 1; }
  tar -c -f "$scratch/site.tar" -C ".venv/lib/$python/site-packages" --exclude '*rankwise*' \
    --exclude=./{kubernetes,mypy,mypyc,torch/include,torch/test} \
    --exclude=./{jax,scipy,transformers,lightning,accelerate,matplotlib}'*' .
  buildah add -q "$container" "$scratch/site.tar" "$site"
  buildah commit -q --rm "$container" "$1" >/dev/null
}

python=$(basename .venv/lib/python3*)
torch=$REGISTRY/torch:$python-$(sha256sum constraints.txt | cut -c1-12)
exists $REGISTRY/python:test || python_image
exists "$torch" || torch_image "$torch"
buildah tag "$torch" $REGISTRY/torch:test
make -s images ENGINE=buildah BUILD_FLAGS='--layers --quiet' REGISTRY=$REGISTRY TAG=test \
  OPERATOR_BASE=$REGISTRY/python:test WORKER_BASE=$REGISTRY/torch:test
tests/cluster/cluster.sh load $REGISTRY/{torch,operator,example}:test
