"""From text files to token shards: find, read, tokenize in parallel, write, publish."""
