"""The contract with plugins, and their discovery."""
