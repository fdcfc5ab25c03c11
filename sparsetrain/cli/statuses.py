"""Turning the way in which a command ends into a message and an exit status."""

import sys
import traceback
from collections.abc import Callable

from sparsetrain import ranks
from sparsetrain.cli.messages import explain, plain_messages, printable, say
from sparsetrain.training.interruptions import Interrupted
from sparsetrain.training.process_group import leave_ranks

_RESUME = "Run the same command again to go on."


def exit_status(action: Callable[[], int]) -> int:
    has_failed = True
    with plain_messages():
        try:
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
            elif ranks.world_size() > 1:
                traceback.print_exc()  # Now, since torchrun may end this rank once it has left.
            else:
                raise
            return 1
        finally:
            leave_ranks(has_failed)
