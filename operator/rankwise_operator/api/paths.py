"""The URL paths of objects on the API server."""

from rankwise_operator.api.base import API_VERSION, KIND


def path(kind: str, namespace: str | None, name: str = "", api_version: str = "v1") -> str:
    """The path of one object, or without a name of all of that kind.

    Without a namespace, it covers all namespaces.
    """
    api_version = API_VERSION if kind == KIND else api_version
    root = f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"
    plural = (f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}s").lower()
    return "/".join(filter(None, [root, namespace and f"namespaces/{namespace}", plural, name]))
