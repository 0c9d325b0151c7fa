"""Parts of a pod spec for jobs on the test bed."""

# An entry of `env`, for a job that restarts several times in a row. The lease keeps its real
# length: the chart's operator counts on it, and a shorter one could expire on a busy machine.
SHORT_BACKOFF = {"name": "RANKWISE_TEST_MAX_BACKOFF_SECONDS", "value": "1"}


def spread_over_machines(labels):
    """An affinity that puts pods with these labels on different machines, if there is a choice."""
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}}
    preferred = [{"weight": 100, "podAffinityTerm": term}]
    return {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}


def host_folders(**folders):
    """Containers and volumes by which the trainer has each of this machine's folders at /NAME."""
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in folders]
    volumes = [{"name": name, "hostPath": {"path": str(path)}} for name, path in folders.items()]
    return {"containers": [{"name": "trainer", "volumeMounts": mounts}], "volumes": volumes}
