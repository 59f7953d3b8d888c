"""Keeping a fork by another thread out of brief work that the child could not finish."""

import os
import threading

postponed = threading.RLock()
"""A fork waits for it. It is for brief work, such as an import."""

os.register_at_fork(
    before=postponed.acquire, after_in_parent=postponed.release, after_in_child=postponed.release
)
