"""The library behind the commands in tools/."""
