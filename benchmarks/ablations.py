"""Scores each method with one of our additions disabled by a setting."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from cases import Case

import napari_gmm as gmm

ABLATIONS: dict[str, dict[str, dict[str, Any]]] = {
    "local_gmm": {
        "Nothing": {},
        "Bias field": {"bias": False},
        "Haze": {"shading": "smooth"},
        "Rims": {"rims": False},
        "Blur": {"blur": 0},
        "Smoothing": {"smoothing": 0},
        "Everything": {"published": True},
    },
    "threshold": {
        "Nothing": {},
        "Edge scale": {"edge_scale": 0},
        "Smoothing": {"smoothing": 0},
        "Everything": {"published": True},
    },
}


def score_ablations(method: str, sets: dict[str, list[Case]]) -> Iterator[dict[str, str]]:
    function = getattr(gmm, method)
    if method == "threshold":
        sets = {name: cases for name, cases in sets.items() if cases[0].classes == 2}
    for ablation, settings in ABLATIONS[method].items():
        row = {"Disabled": ablation}
        for name, cases in sets.items():
            scores = [
                case.compute_dice(case.segment(function, **settings).labels) for case in cases
            ]
            row[name] = f"{np.mean(scores):.3f}"
        yield row
