"""The `arcring` command. Run `arcring --help` for its subcommands."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from arcring import __version__
from arcring.errors import ArcringError, UserError, describe_os_error

# Modules are imported on use, so that the commands without torch start at once.
COMMANDS = {
    "train": ("arcring.train", "Train, resume or evaluate a run."),
    "solve": ("arcring.solve", "Answer tasks with a trained model and write a submission."),
    "score": ("arcring.cli.score", "Score a submission."),
    "data": ("arcring.cli.data", "Check, compare, draw or pack a source of tasks."),
    "checkpoints": ("arcring.cli.checkpoints", "List and verify a run's checkpoints."),
    "export": ("arcring.cli.export", "Write a checkpoint's model as safetensors and JSON."),
    "report": ("arcring.cli.report", "Write one HTML page about one or more runs."),
    "parity": ("arcring.cli.parity", "Compare the launched topology with the plain reference."),
    "bench": ("arcring.cli.bench", "Measure speed and memory against baselines."),
}


def main(argv: Sequence[str] | None = None) -> None:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if name in ("-h", "--help"):
            print("usage: arcring COMMAND [--help]\n")
            print("\n".join(f"  {command:<13}{summary}" for command, (_, summary) in COMMANDS.items()))
        elif name == "--version":
            print(f"arcring {__version__}")
        elif name in COMMANDS:
            importlib.import_module(COMMANDS[name][0]).main(arguments)
        else:
            raise UserError(f"there is no command {name!r}. Choose from {', '.join(COMMANDS)}.")
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python would flush once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (ArcringError, OSError) as error:
        known = describe_os_error(error) if isinstance(error, OSError) else error
        print(f"arcring: error: {known}", file=sys.stderr)
        sys.exit(known.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
