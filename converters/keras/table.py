import keras

from samegraph.graph.operators import OperatorTable

OPERATORS = OperatorTable("Keras")
ON_TENSORFLOW = keras.config.backend() == "tensorflow"
ON_JAX = keras.config.backend() == "jax"
