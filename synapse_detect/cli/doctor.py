import typer

from synapse_detect.cli import options as shared
from synapse_detect.cli.console import print_facts


def doctor(device: shared.Device = "auto") -> None:
    """Say which device, kernels and neighbour search will be used, and how to put an idle GPU to work."""
    from synapse_detect.doctor import diagnose

    facts, advice = diagnose(device)
    print_facts(facts)
    for line in advice:
        typer.echo(f"\n{line}")
