"""Recognises mitochondrial genes by symbol in any letter case, and by human or mouse Ensembl id."""

import re

import numpy as np
import pandas as pd

from .genes import gene_aliases

_HUMAN = (
    *(198695, 198712, 198727, 198763, 198786, 198804, 198840, 198886, 198888, 198899, 198938, 212907, 228253),
    *(209082, 210049, 210077, 210082, 210100, 210107, 210112, 210117, 210127, 210135, 210140, 210144, 210151),
    *(210154, 210156, 210164, 210174, 210176, 210184, 210191, 210194, 210195, 210196, 211459),
)
_MOUSE = (*range(64336, 64362), *range(64363, 64373), 65947)
_IDS = {f"ENSG{number:011}" for number in _HUMAN} | {f"ENSMUSG{number:011}" for number in _MOUSE}
_SYMBOL = re.compile(r"(?i)(?:\w+_)?mt[-.:]")  # after an optional genome prefix; R writes MT-CO1 as MT.CO1


def mitochondrial_genes(var: pd.DataFrame) -> np.ndarray:
    found, aliases = np.zeros(len(var), bool), [names.tolist() for names in gene_aliases(var)]
    for names in (names for number, names in enumerate(aliases) if names not in aliases[:number]):
        for gene, name in enumerate(map(str, names)):
            if name.startswith("ENS"):
                stem, dot, version = name.partition(".")
                if stem in _IDS and (not dot or version.isdecimal()):
                    found[gene] = True
            if "mt" in name.lower() and _SYMBOL.match(name):
                found[gene] = True
    return found
