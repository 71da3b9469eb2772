"""Whether a new bundle may replace an old one."""
