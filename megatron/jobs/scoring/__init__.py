"""`deepy score`: a loss and an embedding for every sample of a dataset, written to a folder of Parquet files.

The input is divided into parts, each of which becomes one file (`inputs`). A first pass validates and counts them
(`scan`). The ranks then score the parts that the folder still lacks (`job`), so an interrupted job resumes. `folder`
is the format, for writing and for reading.
"""
