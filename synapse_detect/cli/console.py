"""Progress bars and summaries."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import typer

from synapse_detect.progress import Progress

PIXELS_FROM = 100_000  # A total this large counts pixels, not steps.


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on standard error, where that is a terminal, with the throughput and the time left."""
    import rich.console
    import rich.progress

    console = rich.console.Console(stderr=True)
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.TextColumn("{task.fields[rate]}"))
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:
        tasks: dict[str, rich.progress.TaskID] = {}

        def report(task: str, done: float, total: float) -> None:
            if task not in tasks:
                tasks[task] = bars.add_task(task, completed=int(done), rate="")
            speed = bars.tasks[tasks[task]].speed
            rate = f"{speed / 1e6:.0f} Mpx/s" if speed and total >= PIXELS_FROM else ""
            bars.update(tasks[task], completed=done, total=total, rate=rate)

        yield report


def print_facts(facts: Mapping[str, object]) -> None:
    width = max(map(len, facts))
    for name, value in facts.items():
        typer.echo(f"{name:<{width}}  {value}")
