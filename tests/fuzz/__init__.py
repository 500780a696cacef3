"""Fuzzes the parsers that we wrote, with valid inputs and mutations of them.

    .venv/bin/python -m tests.fuzz --seconds 3600 [--seed S] [--only PARSER]

Each parser has two functions. `make(random)` returns an input and what it means, or None for the meaning
once the input is mutated. `check(data, meaning)` asserts the parser's properties. It may raise
UnreadableError only when the meaning is None.
"""
