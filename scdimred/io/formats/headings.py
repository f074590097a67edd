"""Patterns that tell from its heading whether a row or column holds expression, names or an annotation."""

import re
from collections.abc import Sequence
from itertools import pairwise

from ..delimited import simplified

# The patterns match a heading as `simplified` gives it.
_NUMBERING = r"(?:ids?|index|idx|number|num|no)"
_GENE_NAMES = (
    r"(?:ensembl|entrez|hgnc|hugo|mgi|external)?(?:genes?|features?|symbols?|probes?|probeset|transcripts?)"
    rf"(?:{_NUMBERING}|names?|symbols?)?|(?:ensembl|entrez)(?:id)?|idref"
)
_CELL_NAMES = (
    rf"(?:cells?|barcodes?|cellbarcodes?|samples?|patients?|subjects?|donors?|spots?)(?:{_NUMBERING}|names?)?"
    rf"|(?:bead|bin|nucleus|object|entity|obs){_NUMBERING}"
)
_ROW_NAMES = rf"id|index|idx|names?|row(?:names?|{_NUMBERING})|unnamed\d+|level0"  # IDS is a gene
_CLUSTERS = r"(?:assigned|seurat)?clusters?|leiden|louvain"
# An axis counts only next to one of these words, since XIN, yin and row are genes.
_PLACE = r"(?:cent(?:er|re|roid)|global|local|spatial|slide|fov|pos(?:ition)?|coord(?:inate)?s?|location|pixels?|pxl"
_PLACE += r"|min|max|cell|array|image|microns?)"
_AXIS = r"(?:[xyz]|row|col(?:umn)?)"
COORDINATE = re.compile(
    rf"(?:{_PLACE}+{_AXIS}{_PLACE}*|{_AXIS}{_PLACE}+)(?:px|[uµμm]m|in(?:full|low|hi)res)?|[xyz](?:px|[uµμ]m)"
)
_POSITIONS = (
    rf"{COORDINATE.pattern}|intissue|position|z(?:level|plane|slice|layer|stack)|(?:umap|tsne)[123]"
    rf"|(?:fov|fieldofview|slide|region|section|plate|well|tile|lane){_NUMBERING}?|roi{_NUMBERING}"
)
_MEASUREMENTS = (
    r"(?:cell|nucleus)?(?:area|volume)|height|n(?:count|feature)(?:rna|adt|sct|spatial)|n(?:genes?|umis?|counts)"
    r"|ngenesbycounts|(?:total|transcript|nucleus|\w*(?:control|codeword|probe))counts?|percentm(?:t|ito)|pctcountsmt"
)

NAMES = re.compile(f"{_GENE_NAMES}|{_CELL_NAMES}|{_ROW_NAMES}|x|")  # R calls an unnamed column X
NUMBERED = re.compile(rf"{_NUMBERING}$|^unnamed")  # headings of NAMES that denote an index
OF_GENES = re.compile(rf"(?:{_GENE_NAMES})(?:type|biotype|length)?|chr(?:om(?:osome)?)?|strand|biotype")
OF_CELLS = re.compile(
    rf"(?:{_CELL_NAMES})(?:types?)?|{_CLUSTERS}|{_POSITIONS}|{_MEASUREMENTS}|labels?|class|batch|condition|diagnosis"
    r"|disease|cancer|tumou?r|tissue|treatment|sex|gender|age|status|outcome|origident"
)
# Words that may be the heading of an annotation or the name of a sample.
LIKE_A_SAMPLE = re.compile(r"cell|sample|patient|subject|donor|condition|disease|cancer|tumou?r|tissue|treatment")
_OF_EITHER = re.compile(rf"{_ROW_NAMES}|{_CLUSTERS}|length|width")
_SUMMARIES = re.compile(r"__\w+|N_(?:unmapped|multimapping|noFeature|ambiguous)")  # of HTSeq and STAR; not simplified
# Unsimplified headings that end in an index or a position, such as bin_x. Digits rule out genes such as dm6_y.
_NUMBERED_THING = re.compile(r"(?:[a-z]{2,}[_ ])+(?:id|idx|index|number|tag|position|pos|row|col|[xyz])", re.IGNORECASE)
TOTALS = ("total", "totals", "sum", "grandtotal")


def is_annotation(heading: str, among: str) -> bool:
    """Return whether the numbers under a heading are an annotation, among "genes" or among "cells".

    The two differ: no gene is called Tumor, but a sample may be.
    """
    word = simplified(heading)
    if OF_GENES.fullmatch(word) or _OF_EITHER.fullmatch(word) or _SUMMARIES.fullmatch(heading):
        return True
    return among == "genes" and bool(
        OF_CELLS.fullmatch(word) or _NUMBERED_THING.fullmatch(heading) or word in ("start", "end")
    )


def coordinates_in(headings: Sequence[str], among: str) -> list[str]:
    """Return the headings that are positions only in context: x with y, row with col, start with a chromosome."""
    words = [heading.lower() for heading in headings]
    if among == "cells":
        placed = not {"chr", "chrom", "chromosome", "strand"}.isdisjoint(words)
        return [heading for heading in headings if placed and heading.lower() in ("start", "end")]
    for at, pair in enumerate(pairwise(words)):
        if set(pair) in ({"x", "y"}, {"row", "col"}, {"row", "column"}):
            found = headings[at : at + 2 + (words[at + 2 : at + 3] == ["z"])]
            if words[at - 1 : at] != ["w"] and len(found) < len(words):  # not genes that go by letters
                return [*found, *coordinates_in([*headings[:at], *headings[at + len(found) :]], among)]
    return []
