from dataclasses import dataclass, field
from typing import Dict, List, Optional

import pytest
from ansible_collections.fleetops.vllm.plugins.module_utils._records.phases import Phase
from ansible_collections.fleetops.vllm.plugins.module_utils._store import codec
from ansible_collections.fleetops.vllm.plugins.module_utils._store.records import Access


@dataclass
class Record:
    phase: Phase
    size: Optional[float]
    files: Dict[str, Access]
    added_later: List[str] = field(default_factory=list)


OLD = {"phase": None, "size": 1, "files": {"a": {"mode": 0, "uid": 0, "gid": 0}}}


def test_a_record_without_a_later_field_opens_and_is_written_back_unchanged():
    record = codec.decode(Record, {**OLD, "format": 1})
    assert (record.phase, record.added_later, codec.encode(record)) == (Phase.NEW, [], OLD)
    record.added_later.append("x")
    assert codec.encode(record) == {**OLD, "added_later": ["x"]}


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({}, "it lacks phase, size, files"),
        ([], "its content cannot be '[]'"),
        ({**OLD, "phase": "resting"}, "phase cannot be 'resting'"),
        ({**OLD, "size": "1"}, "size cannot be '1'"),
        ({**OLD, "files": {"a": {"mode": 0, "uid": 0}}}, "it lacks files.gid"),
    ],
)
def test_a_malformed_record_names_its_field(stored, message):
    with pytest.raises(codec.Malformed) as raised:
        codec.decode(Record, stored)
    assert str(raised.value) == message
