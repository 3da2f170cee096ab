"""Readers of providers' formats. Each lists a file's fields as `Record`s, whose values are read only on demand."""
