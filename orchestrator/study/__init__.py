"""A study: the runs of several stages, or of a sweep, from one file."""
