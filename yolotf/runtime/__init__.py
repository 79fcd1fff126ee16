"""The Keras backends (TensorFlow and JAX), their devices, and the training step on each."""
