"""Options as people write them: YAML files, and shapes and values as text."""
