"""Source-free domain adaptation: the `Task` interface, the method registry, and label-free model selection."""
