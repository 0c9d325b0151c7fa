"""`rankwise why`."""

import contextlib

from rankwise_cli.commands.options import Context, Job, Kubeconfig, Namespace, Output, connect


def why(
    job: Job,
    output: Output = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Say why a job is waiting, slow, stalled or failed."""
    from rankwise_cli.client import coordinator
    from rankwise_cli.views import terminal
    from rankwise_cli.views.why import explain, view
    from rankwise_operator.decide.status import STALLED, is_true

    client = connect(namespace, context, kubeconfig)
    found, stacks = client.status(job), []
    if is_true(found.status, STALLED):
        with contextlib.suppress(coordinator.Unreachable):
            stacks = coordinator.fetch_stacks(client, found)
    explanation = explain(found, stacks, lambda *words: terminal.invocation(client, *words))
    if output:
        terminal.dump(explanation.data(), output)
    else:
        terminal.show(view(explanation))
