"""What every op shares. Nothing here names an op.

- `declaration.py` is the record that an author writes, and `spec.py` fills in its gaps, using `inference.py`.
- `dispatch.py` is the path of a call. `arguments.py`, `context.py`, `devices.py` and `replay.py` serve it.
- `keys.py` and `space.py` define keys and configs, and `tables/` maps the one to the other.
"""
