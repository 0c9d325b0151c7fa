"""`rankwise suspend`, `rankwise resume` and `rankwise delete`."""

from collections.abc import Callable

from rankwise_cli.commands import options
from rankwise_cli.commands.options import Context, Jobs, Kubeconfig, Namespace, connect
from rankwise_cli.errors import ClusterError, InputError
from rankwise_cli.output import say


def suspend(
    jobs: Jobs, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Stop jobs gracefully and free their GPUs."""
    client = connect(namespace, context, kubeconfig)
    _for_each(
        jobs, lambda job: "is being suspended" if client.suspend(job) else "is suspended already"
    )


def resume(
    jobs: Jobs, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Run suspended jobs again."""
    client = connect(namespace, context, kubeconfig)
    _for_each(jobs, lambda job: "is being resumed" if client.resume(job) else "is not suspended")


def delete(
    jobs: options.OptionalJobs = None,
    selector: options.Selector = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Delete jobs, with their pods and code. Their folders on volumes stay."""
    from rankwise_cli.manifests import labels

    chosen = options.names_or_selector(jobs, selector)
    client = connect(namespace, context, kubeconfig)
    uids: dict[str, str | None] = {}
    if isinstance(chosen, str):
        found = client.jobs(False, say, labels.selector(chosen, must_name_a_label=True))
        if not found:
            say(f"no job in the namespace {client.namespace} matches {chosen}")
        uids = {job.metadata.name: job.metadata.uid for job in found}

    def delete_one(job: str) -> str:
        client.delete(job, uids.get(job))
        return "is deleted"

    _for_each(jobs or list(uids), delete_one)


def _for_each(jobs: list[str], action: Callable[[str], str]) -> None:
    """Prints the action's outcome for every job, even after an error. Errors come at the end."""
    problems = []
    for job in jobs:
        try:
            print(job, action(job))
        except (InputError, ClusterError) as error:
            problems.append(str(error))
    if problems:
        raise InputError(*dict.fromkeys(problems))
