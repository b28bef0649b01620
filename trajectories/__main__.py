"""The command line: `python -m trajectories COMMAND`."""

import argparse
import sys
from pathlib import Path

from .commands import bench, check, compile, info
from .errors import NotEnoughData


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m trajectories")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("info", help="describe a checkpoint or a robot dataset")
    command.set_defaults(run=info.run)
    command.add_argument("path", type=Path, help="a checkpoint, a LeRobot folder or an .hdf5 file")
    command.add_argument(
        "--json", action="store_true", dest="as_json", help="print JSON rather than text"
    )
    command.add_argument(
        "--plot",
        nargs="?",
        const=True,
        type=Path,
        dest="picture",
        metavar="IMAGE",
        help="draw the streams and the returns, by default to the checkpoint's name plus .png",
    )

    command = commands.add_parser("compile", help="build every kernel, so that no call has to")
    command.set_defaults(run=compile.run)

    command = commands.add_parser("check", help="hold this installation's results to plain numpy")
    command.set_defaults(run=check.run)
    command.add_argument("--device", default="auto", help="such as cuda:1; by default, auto")

    command = commands.add_parser("bench", help="time our samplers, plain numpy and your buffer")
    command.set_defaults(run=bench.run)
    command.add_argument("path", nargs="?", type=Path, help="a checkpoint, for real steps")
    bench.add_flags(command)
    command.add_argument(
        "--json", action="store_true", dest="as_json", help="print JSON rather than a table"
    )

    arguments = vars(parser.parse_args())
    try:
        arguments.pop("run")(**arguments)
    except (ValueError, OSError, MemoryError, ModuleNotFoundError, NotEnoughData) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
