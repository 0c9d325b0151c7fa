#!/usr/bin/env bash
# Builds the images that the cluster tests use, with no registry, and loads them into the test bed.
#
#   python:test        this machine's distribution with python3, in place of python:3.11-slim
#   torch:test         python:test with .venv's PyTorch, in place of pytorch/pytorch
#   operator:test      the real Containerfile, built on python:test
#   example:test       the real Containerfiles of the worker and the example, built on torch:test
#   operator:released  the released operator and worker, if the git history has their source
#
# The first two are kept between runs, and the rest reuse the layers that have not changed.
set -euo pipefail
cd "$(dirname "$0")/../.."
export BUILDAH_ISOLATION=chroot
REGISTRY=localhost/rankwise
scratch=$(mktemp -d)
trap 'wait; rm -rf "$scratch"' EXIT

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
  site=$(buildah mount "$container")$site
  mkdir -p "$site"
  # Each byte is copied several times on its way to the nodes, so large unused packages stay out.
  tar -c -C ".venv/lib/$python/site-packages" --exclude '*rankwise*' --exclude '*__mypyc*' \
    --exclude=./{kubernetes,mypy,mypyc,pip,torch/include,torch/test,'torch/bin/test_*'} \
    --exclude=./{jax,scipy,transformers,tokenizers,hf_xet,lightning,accelerate,matplotlib}'*' \
    --exclude=./{wandb,coreweave,cwevals,opentelemetry,tensorboard,grpc}'*' . |
    tar -x -C "$site"
  buildah commit -q --rm "$container" "$1" >/dev/null
}

# The release's packages go in front of the current ones, so that no dependency is installed again.
released_image() { # SOURCE
  local container
  container=$(buildah from $REGISTRY/operator:test)
  buildah copy -q "$container" "$1" /opt/released
  buildah config --env PYTHONPATH=/opt/released/operator:/opt/released/worker \
    --entrypoint '["python3", "-m", "rankwise_operator"]' --cmd '' "$container"
  buildah commit -q --rm "$container" $REGISTRY/operator:released >/dev/null
}

build() { # TARGET
  make -s "$1" ENGINE=buildah BUILD_FLAGS='--layers --quiet' REGISTRY=$REGISTRY TAG=test \
    OPERATOR_BASE=$REGISTRY/python:test WORKER_BASE=$REGISTRY/torch:test >/dev/null
}

python=$(basename .venv/lib/python3*)
torch=$REGISTRY/torch:$python-$(sha256sum constraints.txt | cut -c1-12)
exists $REGISTRY/python:test || python_image

# The operator's images need no PyTorch, so they are built while the others are built and loaded.
operators=("$REGISTRY/operator:test")
if tests/cluster/release.sh "$scratch/released"; then operators+=("$REGISTRY/operator:released"); fi
(
  build operator-image
  [ ! -d "$scratch/released" ] || released_image "$scratch/released"
) &
operator_build=$!

exists "$torch" || torch_image "$torch"
buildah tag "$torch" $REGISTRY/torch:test
build example-image
tests/cluster/cluster.sh load $REGISTRY/{torch,example}:test
wait $operator_build
tests/cluster/cluster.sh load "${operators[@]}"
