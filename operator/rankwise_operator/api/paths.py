"""How to ask the API server for objects: their URL paths, and the form of a list."""

from rankwise_operator.api.base import API_VERSION, KIND

# As a request's Accept header, this gets a list that has only each object's metadata.
ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


def path(kind: str, namespace: str | None, name: str = "", api_version: str = "v1") -> str:
    """The path of one object, or without a name of all of that kind.

    Without a namespace, it covers all namespaces.
    """
    api_version = API_VERSION if kind == KIND else api_version
    root = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
    plural = (f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s").lower()
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))
