"""systemd as the owner of containers' scopes, and as our own supervisor."""
