"""Providers' files, in one convention. A reader lists a file's fields as `Record`s, and reads none unasked."""
