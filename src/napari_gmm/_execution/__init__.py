"""Blockwise execution of the methods: reading, caching, threads, clusters and dask graphs."""
