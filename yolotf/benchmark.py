"""Measure how many images per second a model trains on and detects in. No file is written."""

from collections.abc import Sequence

from yolotf import cli
from yolotf.runtime import environment
from yolotf.training.settings import Settings

_SETTINGS = "model weights loss strides image_size crop batch_size accumulate device precision"
_SETTINGS += " mosaic cache_gib skip_bad_labels"


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser("benchmark", __doc__)
    cli.add_data_arguments(parser, required=False)
    parser.add_settings(Settings, *_SETTINGS.split(), for_training=True)
    parser.add_argument(
        "--seconds", type=float, default=10, metavar="S", help="how long to train (default: 10)"
    )
    options = vars(parser.parse_args(argv))
    if not 0 < (seconds := options.pop("seconds")) <= 3600:
        parser.error(f"--seconds must be above 0 and at most 3600, got {seconds:g}")
    settings = Settings(**options)

    environment.enable_onednn_for_training(settings.batch_size)
    from yolotf.training.speed import measure_speed

    print(measure_speed(settings, seconds))


if __name__ == "__main__":
    cli.run_command(main)
