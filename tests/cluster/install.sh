#!/usr/bin/env bash
# Installs the programs that cluster.sh, the chart's tests and the GPU stand-in need: system packages
# with apt, and Kubernetes, Helm, actionlint, promtool and two Pythons into .tools/. Run it as root.
set -euo pipefail
cd "$(dirname "$0")/../.."

packages=(containernetworking-plugins iptables nftables iproute2 busybox-static buildah mmdebstrap
  openssl make git g++ binutils python3-venv)
# Docker's own containerd package conflicts with the distribution's, and does as well.
command -v containerd >/dev/null || packages+=(containerd runc)
if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${packages[@]}"
fi

# Not `create`, which refuses a folder in which `make gpusim` has already put something.
mkdir -p .tools/conda-meta
[ -x .tools/bin/kubelet ] || micromamba install --quiet --yes --prefix "$PWD/.tools" \
  --override-channels --channel conda-forge \
  kubernetes-{server,node,client}=1.34.3 kubernetes-helm=4.2.0 etcd=3.4.16 coredns=1.8.4 \
  actionlint=1.7.12

# Unpacked, since installing the package that holds it would start a server.
if [ ! -x .tools/bin/promtool ]; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  apt-get update -qq
  (cd "$scratch" && { apt-get download -qq promtool || apt-get download -qq prometheus; } 2>/dev/null)
  dpkg-deb --extract "$scratch"/*.deb "$scratch"
  cp "$scratch/usr/bin/promtool" .tools/bin
fi

# The oldest and the newest Python that the worker is tested on.
for version in 3.10 3.14; do
  [ -x .tools/python$version/bin/python ] || micromamba create --quiet --yes \
    --prefix "$PWD/.tools/python$version" --override-channels --channel conda-forge python=$version
done
