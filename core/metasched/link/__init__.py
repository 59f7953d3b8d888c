"""From a kernel for each task to an artifact: the call table, the check and the files."""
