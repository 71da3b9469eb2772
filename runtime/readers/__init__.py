"""From users' files to items."""
