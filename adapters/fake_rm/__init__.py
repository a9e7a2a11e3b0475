"""A scripted resource manager on a virtual clock, for tests."""
