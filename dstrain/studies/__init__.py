"""Many runs at once: training them, finding and grouping them, and their tables and reports."""
