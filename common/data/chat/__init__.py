"""The parts of `common.data.chat_template`."""
