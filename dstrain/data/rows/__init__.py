"""Turn parsed rows into `Example`s: recognise the columns, and read their cells as text or as turns."""
