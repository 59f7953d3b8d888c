"""From a graph to tasks: where it is cut, and the loops of each piece."""
