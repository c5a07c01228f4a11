import importlib.util

if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
    collect_ignore_glob = ["*"]
