"""One thin Typer command a file. Typer and Rich stay here."""
