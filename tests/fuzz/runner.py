"""Feeds one parser its inputs, and keeps the first of each kind of failure."""

import traceback
from pathlib import Path
from random import Random

from reconciler.base.errors import UnreadableError

from . import documents, marks, programs, records, tables, wire

PARSERS = {
    "protobuf": (wire.make_message, wire.check_message),
    "AllocResp": (wire.make_response, wire.check_response),
    "mountinfo": (tables.make_mounts, tables.check_mounts),
    "device-list": (tables.make_list, tables.check_list),
    "program": (programs.make, programs.check),
    "copy": (programs.make, marks.check_copy),
    "mark": (marks.make_mark, marks.check_mark),
    "record": (records.make_record, records.check_record),
    "notes": (records.make_notes, records.check_notes),
    **documents.PARSERS,
}


class Campaign:
    def __init__(self, name, seed):
        self.name, self.seed = name, seed
        self.inputs = self.refused = self.failed = 0
        self.failures = {}

    def step(self):
        """Tries the next input. Returns the text of a failure, if it is the first of its kind."""
        make, check = PARSERS[self.name]
        self.inputs += 1
        # Each input has a generator of its own, so the seed and its number are enough to make it again.
        data, meaning = make(Random(f"{self.seed} {self.name} {self.inputs}"))
        try:
            check(data, meaning)
        except Exception as error:
            if not isinstance(error, UnreadableError) or meaning is not None:
                return self._note(error, data)
            self.refused += 1
        return None

    def _note(self, error, data):
        self.failed += 1
        frame = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        if kind in self.failures:
            return None
        self.failures[kind] = (
            f"FAILURE of {self.name}, seed {self.seed}, input {self.inputs}: {kind}\n"
            f"  {frame.line}\n  {str(error)[:300]}\n  {data!r}"
        )
        return self.failures[kind]

    def __str__(self):
        counts = f"{self.inputs:,} inputs, {self.refused:,} refused, {self.failed:,} failed"
        return f"{self.name}: {counts}, in {len(self.failures)} distinct ways"
