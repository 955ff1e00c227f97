"""A recurrence as a loop in the graph, with a loop of its own for the gradient.

TensorFlow's gradient of a loop would make the recurrent weight's gradient anew at each step, and
keep its tensors in lists, which cannot pass between a forward and a backward that XLA compiles.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

Tensors = list[tf.Tensor]
Step = Callable[..., Tensors]
"""From the input's share of the gates, the state's share, the states and `inner`, to new states."""


def recurrence(
    step: Step, shares: tf.Tensor, r: tf.Tensor, first: Tensors, inner: Sequence[tf.Tensor] = ()
) -> Tensors:
    """Each state's sequence. The first state times `r` is its share of the gates."""
    count = len(first)
    scope = tf.get_current_name_scope()

    def run(shares: tf.Tensor, r: tf.Tensor, *rest: tf.Tensor) -> tuple[Tensors, Step]:
        first, inner = list(rest[:count]), list(rest[count:])

        def advance(states: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
            recalled = tf.matmul(states[0], r)
            states = step(*row, recalled, *states, *inner)
            return states, [recalled, *states]

        shapes = [(shares.shape[1], r.shape[1]), *(state.shape for state in first)]
        _, (recalls, *sequences) = _loop(advance, first, [shares], shapes)

        def gradient(*given: tf.Tensor) -> Tensors:
            with tf.name_scope(scope), tf.name_scope("gradient"):
                pairs = zip(first, sequences, strict=True)
                earlier = [tf.concat([start[None], states[:-1]], 0) for start, states in pairs]
                return _gradients(step, [shares, recalls, *earlier], r, inner, list(given))

        return sequences, gradient

    return list(tf.nest.flatten(tf.custom_gradient(run)(shares, r, *first, *inner)))


def _gradients(step: Step, seen: Tensors, r: tf.Tensor, inner: Tensors, given: Tensors) -> Tensors:
    """Run the loop backwards.

    `seen` has the sequences of a step's operands, and `given` the gradients of the states'
    sequences.
    """
    count = len(given)
    turned = tf.transpose(r)

    def retreat(carried: Tensors, row: Tensors) -> tuple[Tensors, Tensors]:
        operands = [*row[count:], *map(tf.identity, inner)]
        with tf.GradientTape() as tape:
            tape.watch(operands)
            states = step(*operands)
        of_states = list(map(tf.add, carried[:count], row[:count]))
        of_share, of_recalled, of_hidden, *rest = tape.gradient(
            states, operands, of_states, unconnected_gradients="zero"
        )
        of_hidden += tf.matmul(of_recalled, turned)
        of_inner = map(tf.add, carried[count:], rest[count - 1 :])
        return [of_hidden, *rest[: count - 1], *of_inner], [of_share, of_recalled]

    zeros = [tf.zeros(x.shape[1:], x.dtype) for x in seen[2:]] + list(map(tf.zeros_like, inner))
    shapes = [x.shape[1:] for x in seen[:2]]
    of_rest, (of_shares, of_recalls) = _loop(retreat, zeros, given + seen, shapes, backwards=True)
    hidden, of_recalls = (tf.reshape(x, (-1, x.shape[-1])) for x in (seen[2], of_recalls))
    return [of_shares, tf.matmul(hidden, of_recalls, transpose_a=True), *of_rest]


def _loop(
    body: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]],
    carried: Tensors,
    sequences: Tensors,
    shapes: Sequence[Sequence[int]],
    backwards: bool = False,
) -> tuple[Tensors, Tensors]:
    """Scan `body`, which takes the carry and a row of each sequence, and makes rows of `shapes`."""
    steps, dtype = sequences[0].shape[0], sequences[0].dtype

    def once(done: tf.Tensor, carried: Tensors, made: list[tf.TensorArray]) -> tuple[object, ...]:
        index = steps - 1 - done if backwards else done
        carried, rows = body(carried, [tf.gather(sequence, index) for sequence in sequences])
        return done + 1, carried, [x.write(index, row) for x, row in zip(made, rows, strict=True)]

    arrays = [tf.TensorArray(dtype, steps, element_shape=shape) for shape in shapes]
    _, carried, arrays = tf.while_loop(
        lambda done, *_: done < steps, once, (0, carried, arrays), maximum_iterations=steps
    )
    return carried, [array.stack() for array in arrays]
