"""The int8 layer, and how it takes the place of a float one."""
