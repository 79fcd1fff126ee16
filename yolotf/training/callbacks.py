"""Call the user's callbacks: Keras callbacks, and plain functions of a history row."""

from collections.abc import Mapping, Sequence
from typing import Any

from yolotf.runtime.backend import keras


class UserCallbacks:
    """The `callbacks` of `fit`. To a Keras callback, each validation ends an epoch of `network`."""

    def __init__(self, callbacks: Sequence[Any], network: Any) -> None:
        keras_callbacks = [c for c in callbacks if isinstance(c, keras.callbacks.Callback)]
        self.functions = [c for c in callbacks if c not in keras_callbacks]
        self.callback_list = keras.callbacks.CallbackList(keras_callbacks, model=network)
        self.network = network
        network.stop_training = False

    @property
    def should_stop(self) -> bool:
        """Whether a function has returned True, or a Keras callback has set `stop_training`."""
        return bool(self.network.stop_training)

    def on_train_begin(self, validation_count: int) -> None:
        self.callback_list.on_train_begin()
        self.callback_list.on_epoch_begin(validation_count)

    def on_batch_end(self, batch_index: int, loss: float) -> None:
        if self.callback_list.callbacks:
            self.callback_list.on_train_batch_end(batch_index, {"loss": loss})

    def on_validation_end(self, history: Sequence[Mapping[str, float]]) -> None:
        row = dict(history[-1])
        logs = row | {f"val_{name}": row[name] for name in ("AP", "AP50")}
        self.callback_list.on_epoch_end(len(history) - 1, logs)
        self.callback_list.on_epoch_begin(len(history))
        for function in self.functions:
            if function(dict(row)) is True:
                self.network.stop_training = True

    def on_train_end(self) -> None:
        self.callback_list.on_train_end()
