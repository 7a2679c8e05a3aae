"""Mean Dice of both methods and of the best classical peer, on phantoms or on your own images.

    python benchmarks/accuracy.py [DIRECTORY[:OPTION...]...] [--seed 0] [--ideas [threshold]]

A directory holds each `<name>.<suffix>` beside its `<name>_truth.<suffix>`. Its options are the
background, the number of classes and rare targets, as in `:bright`, `:none:3` or `:rare`.
`--ideas` scores a method with each of our additions disabled instead.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
from ablations import ABLATIONS, score_ablations
from cases import Case, load_set, make_phantom_sets
from peers import GLOBAL_PEERS, run_peers
from report import create_parser, report_table

import napari_gmm as gmm

PUBLIC_DATA_METHOD = """\
`python benchmarks/accuracy.py DIRECTORY... --ants-python PYTHON`, on [these
sets](accuracy.md#data). Mean Dice at default settings; a method is told only the number of
classes, the background's polarity, the mask, the spacing and, for sirst, `targets="rare"`. Colour
is converted to luminance. The error ratio is 1 - Dice over the peer's, so under 1 is better.
Each peer is the best on its set, which no user knows beforehand.

For two classes there are 17 peers: the thresholds of Otsu, Li, Yen and the triangle, each on
the raw, the blurred, the flattened and the top-hat image, and Sauvola. The first eight are the
global peers of `threshold`. For more classes they are multi-Otsu and GaussianMixture, each with
and without a blur, and N4 + Atropos where there is a mask."""
PHANTOM_METHOD = """\
`python benchmarks/accuracy.py`, with the same peers except N4 + Atropos. The images have up to
±60% shading. An empty frame scores 1 if no object is found. The field error is the root mean
square of `bias` over the true field, minus 1: its mean and its maximum over the set."""


def compare_methods(name: str, cases: list[Case], ants_python: Path | None) -> dict[str, object]:
    scores = defaultdict(list)
    field_errors = []
    for case in cases:
        result = case.segment(gmm.local_gmm)
        scores["local_gmm"].append(case.compute_dice(result.labels))
        if case.bias is not None:
            field_errors.append(np.sqrt(np.mean((result.bias / case.bias - 1) ** 2)))
        if case.classes == 2:
            scores["threshold"].append(case.compute_dice(case.segment(gmm.threshold).labels))
        for peer, labels in run_peers(case, ants_python):
            scores[peer].append(case.compute_dice(labels))
    means = {method: np.mean(values) for method, values in scores.items()}
    best_peer = max(sorted(means.keys() - {"local_gmm", "threshold"}), key=means.get)
    best_global = max((means[peer] for peer in GLOBAL_PEERS & means.keys()), default=None)
    ratio = (1 - means["local_gmm"]) / max(1 - means[best_peer], 1e-9)
    row = {
        "Set": name,
        "Images": len(cases),
        "`local_gmm`": f"{means['local_gmm']:.3f}",
        "Its worst image": f"{min(scores['local_gmm']):.3f}",
        "Best peer": f"{best_peer}, {means[best_peer]:.3f}",
        "Error ratio": f"{ratio:.2f}",
        "`threshold`": f"{means['threshold']:.3f}" if "threshold" in means else "",
        "Best global peer": "" if best_global is None else f"{best_global:.3f}",
    }
    if field_errors:
        row["Field error"] = f"{np.mean(field_errors):.1%}, {max(field_errors):.1%}"
    return row


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directories", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ideas", nargs="?", const="local_gmm", choices=ABLATIONS)
    parser.add_argument("--ants-python", type=Path, help="an interpreter that has antspyx")
    options = parser.parse_args()
    sets = dict(map(load_set, options.directories))
    title = "Accuracy on public data" if sets else "Accuracy on phantoms"
    method = PUBLIC_DATA_METHOD if sets else PHANTOM_METHOD
    sets = sets or make_phantom_sets(options.seed)
    if options.ideas:
        report_table("", "", score_ablations(options.ideas, sets), record=False)
        return
    rows = (compare_methods(name, cases, options.ants_python) for name, cases in sets.items())
    report_table(title, method, rows, options.record)


if __name__ == "__main__":
    main()
