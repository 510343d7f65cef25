"""The command line. Commands use the package's lazy names, or import late, so `--help` answers at once."""

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Callable

import typer

from synapse_detect.cli.detect import detect
from synapse_detect.cli.evaluate import evaluate
from synapse_detect.cli.facts import doctor, info
from synapse_detect.cli.options import with_groups
from synapse_detect.cli.quickstart import demo, sample
from synapse_detect.cli.review import review
from synapse_detect.cli.score import score
from synapse_detect.cli.study import audit, report
from synapse_detect.cli.train import train
from synapse_detect.errors import InputError

app = typer.Typer(
    help="Find synapses in electron-microscope images from a few dozen clicks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "From clicks to a density, in order": (review, train, evaluate, detect, audit, report),
    "Something to try it on": (demo, sample),
    "Other tools": (score, info, doctor),
}
for heading, commands in COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=heading)(with_groups(command))


def main() -> None:
    # Importing torch, Numba and pandas makes a million lasting objects. Combing through them, while they load
    # and again at exit, would double the time of a small job.
    gc.set_threshold(100_000)
    # Triton reports what is not collected as leaked.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path need not be valid text.
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    try:
        app(prog_name="synapse-detect")
    except InputError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(
            f"Error: {place}{error.strerror or error}; check the path, its permissions and the free space"
        )
