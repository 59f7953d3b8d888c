"""Help with testing rules, for metasched's own plugins and for anyone's."""

from metasched.testing.kit import assert_conforms, draw, load_space, processor, target, workload

__all__ = ["assert_conforms", "draw", "load_space", "processor", "target", "workload"]
