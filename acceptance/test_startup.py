import time

import pytest


@pytest.mark.m0
@pytest.mark.startup
async def test_startup(edge_trial, edge_record):
    """Planning gives a clear answer without a discrete GPU, and the model loads."""
    if masked := edge_trial.plan_without("gpu_discrete"):
        edge_record(masked_plan=masked.to_json(), plan=edge_trial.plan.to_json())
        assert masked.admitted or masked.refusals, "The plan without a discrete GPU has no answer."
        for refusal in masked.refusals:
            assert refusal.code, f"A refusal has no code: {refusal}"
            assert refusal.remedy, f"A refusal has no remedy: {refusal}"

    started = time.monotonic()
    await edge_trial.load()  # Raises if the plan is refused or the worker fails.
    ready_s = time.monotonic() - started
    edge_record(ready_s=ready_s, summary=f"admitted, and ready in {ready_s:.1f} s")
