"""Fits one threshold by selective sampling and GMPE (Gupta and Sortrakul, 1998)."""
