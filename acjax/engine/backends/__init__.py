"""Many chains on one device."""
