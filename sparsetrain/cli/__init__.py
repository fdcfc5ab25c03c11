"""What the commands share: their arguments, their messages and their exit statuses."""
