"""What `fr-agent run` prints about a real job."""

from tests.harness import script


def test_run_prints_a_verdict_once_and_its_last_lines_lead_to_it(lab):
    rank = {"RANK": "0", "WORLD_SIZE": "1", "FR_AGENT_JOB": "j"}
    outcome = lab.run(script("raise KeyError('gone')"), rank)
    assert outcome.output.count(outcome.finding["summary"]) == 1
    assert outcome.output.count("#1, the origin") == 1
    who, where = outcome.output.splitlines()[-2:]
    assert who.startswith("fr-agent: exception: rank 0 on ")
    assert f"fr-agent incidents {outcome.finding['incident']}" in where
    assert "no rank" not in outcome.output
