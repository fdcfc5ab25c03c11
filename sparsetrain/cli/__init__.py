"""What the commands share: their arguments, messages, tables, progress and exit statuses."""
