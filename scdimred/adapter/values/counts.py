"""The rule for which of several matrices holds the counts."""

import re
from collections.abc import Callable, Iterable, Iterator

from .notes import Element, sample_values

JUST_COUNTS = re.compile(r"(?:(?:raw|umi|rna|x)[-_. ]?)?(?:counts?|umis?|raw)(?:[-_. ](?:raw|rna))?", re.IGNORECASE)


def choose_counts(
    x: Element | None,
    layer_names: Iterable[str],
    layer: Callable[[str], Element],
    raw: Iterable[Element],
    counts_in: Callable[[Element], Element | None],
) -> Element | None:
    """Return the counts in X, or else in a layer named like "counts", or else in raw.

    Any other layer may hold corrected or ambient counts, so it is taken only if it alone has the zeros of X.
    `layer` opens a layer by name, and `counts_in` returns an element's counts if it has any.
    """
    names = sorted(layer_names, key=lambda name: (name != "counts", len(name)))

    def trusted() -> Iterator[Element]:
        if x is not None:
            yield x
        yield from (layer(name) for name in names if JUST_COUNTS.fullmatch(name))
        yield from raw

    if (counts := next(filter(None, map(counts_in, trusted())), None)) or x is None:
        return counts
    others = [counts for name in names if not JUST_COUNTS.fullmatch(name) and (counts := counts_in(layer(name)))]
    detected = sample_values(x.matrix.unscaled()) != 0 if others else None
    alike = [each for each in others if not ((sample_values(each.matrix) != 0) != detected).nnz]
    return alike[0] if len(alike) == 1 else None
