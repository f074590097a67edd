"""A small neural network that tells two sets of points apart.

scikit-learn's takes longer to import than this one takes to train, and can neither add noise nor average its weights.
"""

from itertools import pairwise

import numpy as np

HIDDEN = (64, 32)
BATCH = 128  # points of each set in a step
STEPS = 500
LEARNING_RATE, WEIGHT_DECAY = 0.015, 0.3
MOMENTUM, SQUARES_MOMENTUM = 0.9, 0.99
NOISE = 0.4  # added to each coordinate in training, so that single points are not memorised
SET_ASIDE, SET_ASIDE_STEP = 0.05, 80  # the share of the first set that most resembles the second then stops training

Layers = list[np.ndarray]  # each has a row of weights for each input, and then a row of biases


def log_odds(layers: Layers, points: np.ndarray) -> np.ndarray:
    """Return the log of how much denser the second set is than the first, at each point."""
    return _activations(layers, points)[-1][:, 0]


def train(first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> Layers:
    """Fit by AdamW on batches with equally many points of each set, and average the second half of the steps.

    The first set may hold some points of the second kind, as a sample holds real doublets.
    """
    widths = (first.shape[1], *HIDDEN, 1)
    shapes = [(n_in + 1, n_out) for n_in, n_out in pairwise(widths)]
    ends = np.cumsum([n_rows * n_columns for n_rows, n_columns in shapes])

    def layers_in(flat: np.ndarray) -> Layers:
        return [piece.reshape(shape) for piece, shape in zip(np.split(flat, ends[:-1]), shapes, strict=True)]

    weights, gradient, mean, squares, average = np.zeros((5, ends[-1]), np.float32)
    layers, gradients = layers_in(weights), layers_in(gradient)
    for layer in layers:
        layer[:-1] = rng.normal(0, len(layer) ** -0.5, layer[:-1].shape)
    labels = np.repeat(np.array([0, 1], np.float32), BATCH)[:, None]
    noise = NOISE * rng.standard_normal((64 * BATCH, widths[0]), np.float32)
    for step in range(1, STEPS + 1):
        if step == SET_ASIDE_STEP:
            odds = log_odds(layers, first)
            first = first[odds <= np.quantile(odds, 1 - SET_ASIDE)]
        batch = np.vstack([_draw(first, BATCH, rng), _draw(second, BATCH, rng)]) + _draw(noise, 2 * BATCH, rng)
        _backpropagate(layers, batch, labels, gradients)
        mean += (1 - MOMENTUM) * (gradient - mean)
        squares += (1 - SQUARES_MOMENTUM) * (gradient**2 - squares)
        correction = (1 - SQUARES_MOMENTUM**step) ** 0.5 / (1 - MOMENTUM**step)
        weights -= LEARNING_RATE * (correction * mean / (np.sqrt(squares) + 1e-8) + WEIGHT_DECAY * weights)
        if step > STEPS // 2:
            average += weights / (STEPS // 2)
    return layers_in(average)


def _draw(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return points.take((rng.random(count) * len(points)).astype(int), axis=0)


def _activations(layers: Layers, points: np.ndarray) -> list[np.ndarray]:
    found = [points]
    for layer in layers:
        values = found[-1] @ layer[:-1]
        values += layer[-1]
        found.append(values if layer is layers[-1] else np.maximum(values, 0, out=values))
    return found


def _backpropagate(layers: Layers, points: np.ndarray, labels: np.ndarray, gradients: Layers) -> None:
    """Write the gradient of the summed logistic loss to `gradients`."""
    *inputs, output = _activations(layers, points)
    error = (1 + np.tanh(output / 2)) / 2 - labels
    for layer, gradient, given in zip(layers[::-1], gradients[::-1], inputs[::-1], strict=True):
        gradient[:-1], gradient[-1] = given.T @ error, error.sum(axis=0)
        if given is not points:
            error = np.dot(error, layer[:-1].T) * (given > 0)
