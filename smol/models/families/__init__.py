"""One module for each model family. docs/models.md shows how to add one."""
