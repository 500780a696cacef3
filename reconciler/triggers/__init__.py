"""Event sources that say which container to check, and when. They repair nothing."""
