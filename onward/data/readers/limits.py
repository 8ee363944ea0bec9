"""What a data file may declare. Each limit is far above real use, and is checked before memory is taken."""

MAX_ARRAY_BYTES = 1 << 42
MAX_UNPACKED_ARRAY_BYTES = 1 << 38
MAX_ROWS = 1 << 31
MAX_ROW_BYTES = 1 << 30
MAX_COLUMNS = 50_000
MAX_LINE_LENGTH = 1 << 24
MAX_JSON_ARRAY_BYTES = 1 << 28
MAX_PIXELS = 170_000_000  # just under where Pillow itself gives up
MAX_TOKENS = 1 << 16
MAX_TOKENIZER_BYTES = 1 << 28
MAX_NAMED_CLASSES = 100_000
