"""Published claims as checks: reading them, judging them, and keeping the record."""
