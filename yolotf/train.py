"""Train a detector on labelled images. Without --data, run a demo on generated shapes."""

import time
from collections.abc import Sequence

_START_TIME = time.monotonic()  # --minutes includes the imports.

from yolotf import cli  # noqa: E402
from yolotf.training.settings import Settings  # noqa: E402


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser("train", __doc__)
    cli.add_data_arguments(parser, required=False)
    parser.add_settings(Settings, for_training=True)
    overrides = {
        k: value for k, value in vars(parser.parse_args(argv)).items() if value is not None
    }
    from yolotf.training.fit import run_training

    run_training(overrides, _START_TIME if argv is None else time.monotonic())


if __name__ == "__main__":
    cli.run_command(main)
