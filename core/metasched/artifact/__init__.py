"""Writing and loading artifacts. Nothing here needs TVM's compiler."""
