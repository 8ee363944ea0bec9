from importlib.util import find_spec

# Triton has wheels for Linux only.
collect_ignore_glob = [] if find_spec("triton") else ["*"]
