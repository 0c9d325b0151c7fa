"""Registers the commands, in the order in which `rankwise --help` lists them."""

import typer

from rankwise_cli.commands import (
    access,
    doctor,
    import_jobs,
    lifecycle,
    list_jobs,
    logs,
    render,
    root,
    run,
    scale,
    stacks,
    status,
    sync,
    wait,
    why,
)

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.callback()(root.rankwise)
# Flags that follow the user's command are that command's own.
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command("list")(list_jobs.list_jobs)
app.command()(status.status)
app.command()(logs.logs)
app.command()(why.why)
app.command()(stacks.stacks)
app.command()(sync.sync)
app.command()(sync.restart)
app.command()(wait.wait)
app.command()(access.shell)
app.command()(access.port_forward)
app.command()(access.cp)
app.command()(scale.scale)
app.command()(lifecycle.suspend)
app.command()(lifecycle.resume)
app.command()(lifecycle.delete)
app.command("import")(import_jobs.import_jobs)
app.command()(render.render)
app.command()(doctor.doctor)
