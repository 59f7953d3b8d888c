"""metasched tunes tensor programs for the hardware at hand.

This module is the API for users. Authors of plugins also have `metasched.rules`,
`metasched.searching`, `metasched.backends`, `metasched.commands`, `metasched.sizes` and
`metasched.runtime`. Names are imported on first use, so that `metasched --help` and
`metasched.load` do not wait for the compiler.
"""

import sys
from pathlib import Path

import lazy_loader

# A .pth file does this too, except after `pip install --target`, where Python reads none.
_CARRIED_RUNTIME = str(Path(__file__).parents[1] / "_metasched_carried" / "runtime")
if _CARRIED_RUNTIME not in sys.path and Path(_CARRIED_RUNTIME).is_dir():
    sys.path.append(_CARRIED_RUNTIME)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
