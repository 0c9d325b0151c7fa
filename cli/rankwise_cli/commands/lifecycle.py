"""`rankwise suspend`, `rankwise resume` and `rankwise delete`."""

from collections.abc import Callable

from rankwise_cli.commands.options import Context, Jobs, Kubeconfig, Namespace, connect
from rankwise_cli.errors import ClusterError, InputError


def suspend(
    jobs: Jobs, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Stop jobs gracefully and free their GPUs."""
    _for_each(jobs, connect(namespace, context, kubeconfig).suspend, "is being suspended")


def resume(
    jobs: Jobs, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Run suspended jobs again."""
    _for_each(jobs, connect(namespace, context, kubeconfig).resume, "is being resumed")


def delete(
    jobs: Jobs, namespace: Namespace = None, context: Context = None, kubeconfig: Kubeconfig = None
) -> None:
    """Delete jobs, with their logs and code."""
    _for_each(jobs, connect(namespace, context, kubeconfig).delete, "is deleted")


def _for_each(jobs: list[str], action: Callable[[str], None], outcome: str) -> None:
    """Applies the action to every job, even after an error, and raises the errors at the end."""
    problems = []
    for job in jobs:
        try:
            action(job)
            print(job, outcome)
        except (InputError, ClusterError) as error:
            problems.append(str(error))
    if problems:
        raise InputError(*dict.fromkeys(problems))
