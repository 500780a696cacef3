"""Tests on a fresh machine. They take minutes and need the network, so they run only by name."""
