"""`rankwise stacks`."""

import dataclasses

from rankwise_cli.commands.options import Context, Job, Kubeconfig, Namespace, Output, connect
from rankwise_cli.errors import InputError


def stacks(
    job: Job,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show each rank's current stack, the rarest first."""
    from rankwise_cli.client import coordinator, size
    from rankwise_cli.views import terminal
    from rankwise_cli.views.stacks import view

    client = connect(namespace, context, kubeconfig)
    found = client.status(job)
    try:
        if not (groups := coordinator.fetch_stacks(client, found)):
            raise coordinator.Unreachable("no rank is running")
    except coordinator.Unreachable as error:
        remedy = terminal.invocation(client, "why", job)
        raise InputError(
            f"no stacks of {job}, which is {found.status.phase}: {error}; try `{remedy}`"
        ) from None
    if output:
        terminal.dump({"stacks": [dataclasses.asdict(stack) for stack in groups]}, output)
    else:
        terminal.show(view(groups, size.assignment(found).world_size))
