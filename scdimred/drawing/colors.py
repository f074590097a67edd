"""A palette for categories that colour-blind readers can also tell apart."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np

# Petroff's ten, "Accessible Color Sequences for Data Visualization" (2021), as matplotlib ships them.
FIRST = ("#3f90da", "#ffa90e", "#bd1f01", "#832db6", "#92dadd", "#a96b59", "#e76300", "#b9ac70", "#717581", "#94a4a2")
MISSING = "#d9d9d9"
MOST = 512  # distinct colours; beyond this they repeat

# Linear RGB as seen with normal vision, and roughly without red and without green cones.
_VISIONS = np.array(
    [np.eye(3), [[0.11, 0.89, 0], [0.11, 0.89, 0], [0, 0, 1]], [[0.29, 0.71, 0], [0.29, 0.71, 0], [0, 0.02, 0.98]]]
)


def as_hex(color: str) -> str:
    """Return any colour that matplotlib knows as "#rrggbb". Most are that already, which saves importing it."""
    if isinstance(color, str) and re.fullmatch("#[0-9a-fA-F]{6}", color):
        return str(color)
    from matplotlib.colors import to_hex

    return to_hex(color)


def as_rgb(colors: Sequence[str]) -> np.ndarray:
    """Return a row of red, green and blue, from 0 to 1, for each "#rrggbb"."""
    return np.frombuffer(bytes.fromhex("".join(colors).replace("#", "")), np.uint8).reshape(-1, 3) / 255


def _as_seen(rgb: np.ndarray) -> np.ndarray:
    """Convert RGB to perceived colours: visions × colours × (lightness, red–green, yellow–blue)."""
    opponents = np.array([[0.25, 0.68, 0.07], [0.9, -0.9, 0], [0.2, 0.3, -0.5]])
    return np.cbrt(np.einsum("vij,nj->vni", _VISIONS, rgb**2.2)) @ opponents.T


@cache
def palette(count: int) -> tuple[str, ...]:
    """Return `count` colours. After the first ten, each is the farthest from the others in the worst of 3 visions."""
    grid = np.stack(np.meshgrid(*[np.linspace(0.1, 0.95, 12)] * 3), axis=-1).reshape(-1, 3)
    grid = grid[np.abs(_as_seen(grid)[0, :, 0] - 0.6) < 0.27]  # neither near black nor near white
    rgb = np.vstack([as_rgb(FIRST), grid])
    seen, nearest, chosen = _as_seen(rgb), np.full(len(rgb), np.inf), []
    for number in range(min(count, MOST)):
        pick = number if number < len(FIRST) else int(nearest.argmax())
        chosen.append("#" + np.round(255 * rgb[pick]).astype(np.uint8).tobytes().hex())
        distances = np.linalg.norm(seen - seen[:, pick, None], axis=-1)
        nearest = np.minimum(nearest, distances.min(axis=0) + 0.15 * distances[0])
    return tuple(chosen[number % MOST] for number in range(count))
