"""The local GMM: one energy, minimized on a frame sample, in its published and default forms."""
