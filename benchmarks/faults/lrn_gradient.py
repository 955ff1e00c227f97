"""Deeplearning4j's gradient of local response normalisation is wrong for a large alpha."""

import os

import jpype

from .verdict import conclude

jpype.startJVM(classpath=os.environ["CLASSPATH"].split(os.pathsep))
nn, nd4j = jpype.JPackage("org").deeplearning4j.nn, jpype.JClass("org.nd4j.linalg.factory.Nd4j")
# With these settings, the first channel's output is a / (1 + a**2 + b**2) ** 0.5.
layer = nn.conf.layers.LocalResponseNormalization.Builder(1.0, 3.0, 1.0, 0.5).build()
network = nn.multilayer.MultiLayerNetwork(
    nn.conf.NeuralNetConfiguration.Builder().list(layer).build()
)
network.init()
workspaces = nn.workspace.LayerWorkspaceMgr.noWorkspaces()


def image(a: float, b: float, c: float) -> object:
    """One pixel of three channels."""
    return nd4j.create(jpype.JFloat[:]([a, b, c]), jpype.JInt[:]([1, 3, 1, 1]))


def first_output(b: float) -> float:
    return float(
        network.getLayer(0).activate(image(2, b, 3), True, workspaces).ravel().toDoubleVector()[0]
    )


difference = (first_output(2.01) - first_output(1.99)) / 0.02
first_output(2)
gradients = network.getLayer(0).backpropGradient(image(1, 0, 0), workspaces).getSecond()
right = -2 * 2 / (1 + 2**2 + 2**2) ** 1.5  # the derivative by b, at a = b = 2
conclude(right, "finite differences", difference, float(gradients.ravel().toDoubleVector()[1]))
