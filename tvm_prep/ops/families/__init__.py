"""The records of the operators, one family a file. Each file here is loaded by `ops.table`."""
