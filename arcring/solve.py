"""Answer tasks with a trained model.

python -m arcring.solve --checkpoint RUN --tasks SRC --submission submission.json
torchrun --nproc-per-node 8 -m arcring.solve ...
"""

import sys
from collections.abc import Sequence

from arcring.runtime.program import is_main_process, run_program
from arcring.runtime.stopping import StopSignal


def main(argv: Sequence[str] | None = None) -> None:
    def body(stop_signal: StopSignal) -> None:
        # Imported here, where signals are caught. A wrong flag need not wait for torch either.
        from arcring.inference.options import parse_options

        options, changes = parse_options(sys.argv[1:] if argv is None else argv, quiet=not is_main_process())

        from arcring.inference.command import run

        run(options, changes, stop_signal)

    run_program(body)


if __name__ == "__main__":
    main()
