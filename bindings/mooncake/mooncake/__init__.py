"""Mooncake's transfer engine, on Fenceline. The package has only `mooncake.engine`."""
