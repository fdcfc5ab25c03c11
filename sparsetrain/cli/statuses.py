"""Turning the way in which a command ends into a message and an exit status."""

import sys
import traceback
from collections.abc import Callable

from sparsetrain.base.secrets import scrubbing_errors
from sparsetrain.cli.messages import explain, is_under_torchrun, plain_messages, printable, say
from sparsetrain.errors import Interrupted

_RESUME = "Run the same command again to go on."


def exit_status(action: Callable[[], int]) -> int:
    """Run a command, and print what the user can mend as a message without a traceback."""
    has_failed = True
    with plain_messages():
        try:
            with scrubbing_errors():
                status, has_failed = action(), False
            return status
        except Interrupted as stop:
            has_failed = False  # All ranks have agreed to stop.
            say(f"{stop} A checkpoint is saved. {_RESUME}")
            return stop.exit_status
        except KeyboardInterrupt:
            say(f"Stopped. {_RESUME}")
            return 130
        except Exception as error:
            # From every rank: the cause may be known to one only, such as a corrupt image.
            if (message := explain(error)) is not None:
                print(f"Error: {printable(message)}", file=sys.stderr)
            elif is_under_torchrun():
                traceback.print_exc()  # Now, since torchrun may end this rank once it has left.
            else:
                raise
            return 1
        finally:
            if "torch" in sys.modules:  # Otherwise no ranks have met.
                from sparsetrain.training.process_group import leave_ranks

                leave_ranks(has_failed)
