"""The command-line arguments of the commands that take Hydra's overrides."""

import argparse
from collections.abc import Sequence

from sparsetrain.config.group_files import groups


def overrides_parser(name: str, description: str, listed: Sequence[str]) -> argparse.ArgumentParser:
    """For a command that takes Hydra's overrides. Its help lists the choices of some groups."""
    parser = argparse.ArgumentParser(
        prog=f"python -m sparsetrain.{name}",
        description=description,
        epilog="\n".join(f"{group}: {', '.join(groups()[group])}" for group in listed),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument(
        "-cd",
        "--config-dir",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder with your own exp/NAME.yaml, sweep/NAME.yaml and so on",
    )
    return parser
