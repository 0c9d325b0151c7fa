"""`--volume`: a claim, an NFS export or a folder of the machine, and where to mount it."""

import hashlib
import re
from collections.abc import Sequence

from rankwise_cli.errors import InputError
from rankwise_operator.api.base import DNS_NAME, Manifest

_SERVER = r"[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\]"
# No folder begins with two slashes, so that a URL is not taken for a server and its export.
_SOURCE = rf"(?P<claim>{DNS_NAME})|((?P<server>{_SERVER}):)?(?P<folder>/(?!/)[^:]*)"
_FLAG = rf"({_SOURCE}):(?P<path>/(?!/)[^:]+)(?P<ro>:ro)?"


def parse(flags: Sequence[str]) -> tuple[list[Manifest], list[Manifest]]:
    """Returns the trainer's mounts and the pod's volumes."""
    pairs = list(map(_mount_and_volume, flags))
    mounts = [mount for mount, _ in pairs]
    if len({mount["mountPath"] for mount in mounts}) < len(mounts):
        raise InputError("--volume: two have the same path; give each its own")
    return mounts, list({volume["name"]: volume for _, volume in pairs}.values())


def _mount_and_volume(flag: str) -> tuple[Manifest, Manifest]:
    if not (match := re.fullmatch(_FLAG, flag)):
        raise InputError(
            "--volume: expected a PersistentVolumeClaim and an absolute path, as in data:/data or "
            f"data:/data:ro, but got {flag}; for NFS, write SERVER:/EXPORT:/data, and for a folder "
            "of the cluster's machines, /FOLDER:/data"
        )
    claim, server, folder = match["claim"], match["server"], match["folder"]
    digest = hashlib.sha256(ascii((server, folder)).encode()).hexdigest()[:8]
    source: Manifest
    if claim:
        name = f"claim-{claim.replace('.', '-')}"[:63].rstrip("-")
        source = {"persistentVolumeClaim": {"claimName": claim}}
    elif server:
        name, source = f"nfs-{digest}", {"nfs": {"server": server, "path": folder}}
    else:
        # With this type, a misspelt folder stops the pod. Without, it would be created, empty.
        name, source = f"host-{digest}", {"hostPath": {"path": folder, "type": "Directory"}}
    mount = {"name": name, "mountPath": match["path"]} | ({"readOnly": True} if match["ro"] else {})
    return mount, {"name": name, **source}
