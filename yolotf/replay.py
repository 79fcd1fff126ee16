"""Compare the loss with the reference again, on the batch whose mismatch stopped a training run."""

from collections.abc import Sequence
from pathlib import Path

from yolotf import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.Parser("replay", __doc__)
    parser.add_argument("case", type=Path, metavar="FILE", help="the run directory's failure.npz")
    path = parser.parse_args(argv).case
    path.stat()  # Report a missing file before the slow import.

    from yolotf.training.comparison import replay_case

    stored, recomputed = replay_case(path)
    for label, mismatch in ("in the run", stored), ("recomputed", recomputed):
        print(f"{label}: {mismatch.description if mismatch else 'the loss equals the reference'}")
    return 1 if recomputed else 0


if __name__ == "__main__":
    cli.run_command(main)
