"""A model that is built, not trained, to check the code around a network in any language.

Making a probe: `layouts` and `like` describe a model's interface, and `candidates` its answers.
`model` and `heads` build it as a `graph`, which `onnx_writer` or `litert_writer` serialises.
`make` writes it with its `images` and its `manifest`.

Collecting results: `detections` reads files, with `class_names` and `drawn_images`. `recording`
and `captions` collect what a Python script draws.

Judging: `geometry` searches the pipelines of `transforms` for the one that explains the boxes, by
`matching`, and `placement` applies it to each image. `judge` then checks the input, the `labels`
and the `survivors` of `suppression`, and returns a `verdict`, which `plot` draws.
"""
