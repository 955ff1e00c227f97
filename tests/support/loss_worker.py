"""A PyTorch worker that computes a loss from its graph, and in plain PyTorch to compare."""

import numpy as np
import torch
from torch.nn import functional

from samegraph.graph.loss import with_loss
from samegraph.graph.model import Graph, Node, TensorType
from samegraph.graph.passes.precision import widened
from samegraph.plugins import load_plugin


def ctc(logits, transcript):
    batch, steps, classes = logits.shape
    lengths = [steps] * batch, [transcript.shape[1]] * batch
    scores = logits.log_softmax(2).transpose(0, 1)
    return functional.ctc_loss(scores, transcript, *lengths, classes - 1, "none").mean()


def multibox(logits, boxes, is_background, objects, offsets):
    losses = []
    for n in range(len(logits)):
        matched = is_background[n] == 0
        count = int(matched.sum())
        loss = functional.smooth_l1_loss(boxes[n, matched], offsets[n, matched], reduction="sum")
        loss += functional.cross_entropy(
            logits[n, matched], objects[n, matched] + 1, reduction="sum"
        )
        negatives = -logits[n, ~matched].log_softmax(1)[:, 0]
        loss += negatives.sort(descending=True).values[: 3 * count].sum()
        losses.append(loss / max(count, 1))
    return torch.stack(losses).mean()


def forecast(prediction, state, next_value):
    return functional.mse_loss(prediction, next_value)


class Service:
    def loss_and_gradients(self, kind, outputs, targets):
        """In float64: the graph's loss and its gradients, and then those of plain PyTorch."""
        types = {name: TensorType(np.shape(x)) for name, x in outputs.items()}
        nodes = [Node(x, "Reshape", (f"{x} in",), x, {"shape": types[x].shape}) for x in outputs]
        given = {f"{name} in": kind for name, kind in types.items()}
        graph = widened(with_loss(Graph(tuple(nodes), types | given, (*given,), (*types,)), kind))
        table = load_plugin("converters.pytorch.plain").OPERATORS
        generated = load_plugin("converters.pytorch.generated").generated
        module = generated(table.lower(graph), table, torch.float64)
        leaves = [torch.tensor(np.array(x), requires_grad=True) for x in outputs.values()]
        inputs = [*leaves, *(torch.tensor(np.array(targets[name])) for name in graph.targets)]
        plain = {"ctc": ctc, "multibox": multibox, "forecast": forecast}[kind]
        results = []
        for loss in (module(*inputs)[-1], plain(*inputs)):
            gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
            results.append(torch.cat([x.flatten() for x in (loss, *gradients)]).tolist())
        return results
