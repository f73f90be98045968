"""The command line. Options and help come from each job's signature and docstring."""

import errno
import gc
import json
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated

from cyclopts import App, CycloptsError, Parameter

import vistaray
from vistaray.models.errors import InputError, VistarayError
from vistaray.pipelines.runtime.process import is_debugging, own_process, redirected
from vistaray.pipelines.storage import redacted

# Exit statuses
FAILED = 1
WRONG_INPUT = 2
INTERRUPTED = 128 + signal.SIGINT  # as a shell reports it

VERBS = (
    "demo",
    "train",
    "tune",
    "compare",
    "extract",
    "evaluate",
    "predict",
    "explain",
    "index",
    "search",
    "promote",
    "store",
    "import_",
)


def _app() -> App:
    app = App(
        "vistaray",
        help=vistaray.__doc__,
        version=vistaray.__version__,
        default_parameter=Parameter(negative=(), consume_multiple=False),
        help_format="plaintext",
        result_action="return_value",
    )
    for place, name in enumerate(VERBS):
        app.command(getattr(vistaray, name), name.rstrip("_"), sort_key=place)

    @app.meta.default
    def launch(
        *words: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)],
        as_json: Annotated[
            bool, Parameter("--json", help="Print the result as one JSON object.")
        ] = False,
    ) -> None:
        job, arguments, _ = app.parse_args(words, exit_on_error=False, print_error=False)
        # Whatever a library or child process prints must not land in the result.
        with redirected(1, 2) if job.__module__.startswith("vistaray") else nullcontext():
            result = job(*arguments.args, **arguments.kwargs)
        if result is not None:
            print(json.dumps(result.to_dict()) if as_json else result)

    return app


def _verdict(error: BaseException) -> tuple[int, str]:
    """The exit status, and what to say."""
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED, "Interrupted. The same command carries on from what was finished."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return FAILED, (
            f"The disk is full ({error.filename}). Finished work is kept: free some space, "
            "perhaps with `vistaray store prune`, and run the same command again."
        )
    wrong_path = FileNotFoundError | IsADirectoryError | NotADirectoryError
    is_wrong_input = isinstance(error, InputError | CycloptsError | wrong_path)
    return WRONG_INPUT if is_wrong_input else FAILED, str(error)


def run(words: Sequence[str]) -> int:
    try:
        _app().meta(words, exit_on_error=False, print_error=False)
        return 0
    except (VistarayError, CycloptsError, OSError, KeyboardInterrupt) as error:
        if is_debugging():
            traceback.print_exc()
        status, message = _verdict(error)
    print(f"vistaray: {redacted(message)}", file=sys.stderr)
    if "--json" in words:
        print(json.dumps({"error": redacted(message)}))
    return status


def main() -> None:
    own_process()
    # `ray job stop` sends SIGTERM, and a script's background jobs start with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    status = run(sys.argv[1:])
    sys.stdout.flush()
    gc.freeze()  # spares the interpreter a last search of everything for garbage
    sys.exit(status)
