"""Tests of the aligner's result types."""

import json
import pickle

import pytest
import yaml

from misfit_ros.alignment import AlignmentState


@pytest.mark.parametrize("name", ["off", "searching", "tracking", "holding", "unconfirmed", "fixed", "lost"])
def test_alignment_state_behaves_as_its_string_value(name):
    state = AlignmentState(name)
    assert state == name and {name: True}[state]
    assert (str(state), repr(state), f"{state}", f"{state:>12}") == (name, repr(name), name, name.rjust(12))
    assert json.dumps({state: state}) == json.dumps({name: name})
    assert yaml.safe_dump([state, state]) == yaml.dump([state, state]) == yaml.safe_dump([name, name])
    assert pickle.loads(pickle.dumps(state)) is state
