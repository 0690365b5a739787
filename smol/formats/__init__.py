"""Weight formats, their layouts, and the files that hold them."""
