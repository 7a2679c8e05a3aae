"""Runs N4 + Atropos: python n4_atropos.py INPUT.npz OUTPUT.npz

It is a script of its own, because antspyx has no wheel for this project's Python.
"""

import sys
import time

import ants
import numpy as np

arrays = np.load(sys.argv[1])
spacing = arrays["spacing"].tolist()
image = ants.from_numpy(arrays["image"].astype(np.float32) + 1e-3, spacing=spacing)
mask = ants.from_numpy(arrays["mask"].astype(np.float32), spacing=spacing)
smoothing = f"[0.2,{'x'.join('1' * image.dimension)}]"
start = time.perf_counter()
corrected = ants.n4_bias_field_correction(image, mask)
result = ants.atropos(a=corrected, x=mask, i=f"kmeans[{arrays['classes']}]", m=smoothing, c="[5,0]")
seconds = time.perf_counter() - start
np.savez(sys.argv[2], labels=result["segmentation"].numpy(), seconds=seconds)
