"""`elbowroom top`. `gpus` and `rows` draw, `feed` does the I/O, and the rest is Textual's part."""
