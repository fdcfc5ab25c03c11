"""Turning the way in which a command ends into a message and an exit status."""

import sys
from collections.abc import Callable

from sparsetrain.cli.messages import explain, plain_messages, printable, say
from sparsetrain.training.hardware import leave_ranks
from sparsetrain.training.interruptions import Interrupted

_RESUME = "Run the same command again to go on."


def exit_status(action: Callable[[], int]) -> int:
    with plain_messages():
        try:
            return action()
        except Interrupted as stop:
            say(f"{stop} A checkpoint is saved. {_RESUME}")
            return stop.exit_status
        except KeyboardInterrupt:
            say(f"Stopped. {_RESUME}")
            return 130
        except Exception as error:
            if (message := explain(error)) is None:
                raise
            # From every rank: the cause may be known to one only, such as a corrupt image.
            print(f"Error: {printable(message)}", file=sys.stderr)
            return 1
        finally:
            leave_ranks()
