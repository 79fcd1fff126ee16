"""Train a detector. The entry point is `fit.fit`, and `loop.Loop` runs the steps."""
