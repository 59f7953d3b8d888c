"""From YAML manifests, and what else stands for a space, to a `Space`."""
