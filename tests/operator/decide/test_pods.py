import pytest

from rankwise.protocol import codec
from rankwise.protocol.history import History
from rankwise.protocol.messages import Phase, TerminationMessage
from rankwise.protocol.verdict import MESSAGE_BYTES, OUTPUT_BYTES, Verdict
from rankwise_operator.decide.pods import owned
from tests.support.pods import exited, pod


def test_the_outcome_survives_a_termination_message_cut_anywhere_after_it():
    verdict = Verdict(
        "ExitCode", "m" * MESSAGE_BYTES, 3, 1, 1, "gpu-17", 1, last_output="o" * OUTPUT_BYTES
    )
    whole = TerminationMessage(
        Phase.FAILED, True, History(3, 3, 0, (verdict,)), f"no restarts left: {verdict}"
    )
    text = codec.dumps(whole)
    assert len(text) < 1400
    assert pod(exited(text)).termination_message == whole
    for end in range(len('{"outcome":"Failed"'), len(text)):
        message = pod(exited(text[:end])).termination_message
        assert message.outcome == Phase.FAILED
        assert (message.history.attempt, message.history.restarts) in [(3, 3), (-1, 0)]


@pytest.mark.parametrize("text", ["", "Traceback {", '{"loss": 1}', '{"outcome": 3}', "{" * 4000])
def test_other_output_is_not_taken_for_a_termination_message(text):
    assert pod(exited(text)).termination_message is None


def test_a_pod_with_copied_labels_is_not_adopted():
    assert owned([pod().manifest], "another uid") == []
