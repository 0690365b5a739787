"""Where an executor runs, and how it is started."""
