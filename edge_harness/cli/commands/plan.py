"""`edge-harness plan`"""

import argparse
from dataclasses import asdict

from ...config.values import format_size
from ...errors import ExitStatus
from ...planning.plan import Plan
from ...planning.planner import choose_plan
from ...routes.table import Config
from ...tables import print_table
from ...tasks.planning import plan_by_task
from ..result import Result


def plan(config: Config, _: argparse.Namespace) -> Result:
    if config.has_pipeline:
        from . import pipeline  # It imports every task, which takes longer than a decoder's plan.

        return pipeline.plan(config)
    chosen = choose_plan(config, to_run=False, by_task=plan_by_task)
    config.warn_of_unused(chosen.route.name)
    if chosen.skipped:
        print(chosen.describe_skipped())
    _show_budget(chosen)
    if chosen.support and not chosen.support.refusal:
        print(chosen.support.message)
    for file, digest in (chosen.digests or {}).items():
        print(f"sha256 {digest}  {file}")
    print()
    for refusal in chosen.refusals:
        if refusal not in chosen.skipped:
            print(refusal)
    device = chosen.target and chosen.target.device
    admitted = f"admitted on {device.id} ({device.name})" if device else "admitted"
    print(f"{chosen.route.name}: {admitted if chosen.admitted else 'refused'}")
    return ExitStatus.PASSED if chosen.admitted else ExitStatus.REFUSED, chosen.to_json()


def _show_budget(chosen: Plan) -> None:
    if not chosen.budget:
        return
    workload = chosen.workload
    shape = (
        f"{workload.max_num_seqs} x {workload.max_model_len} tokens" if workload else chosen.task
    )
    print(f"\n{chosen.route.settings.model} in {chosen.dtype}, {shape}")
    terms = [
        (term.removesuffix("_bytes"), format_size(size))
        for term, size in asdict(chosen.budget).items()
        if term.endswith("_bytes") and term != "host_bytes" and (size or workload)
    ]
    print_table(terms, indent=2, right=[1])
    if chosen.model and not chosen.model.architecture.is_cache_known:
        print("The KV cache of this model family is not known, so kv is an upper bound.")
    if chosen.offload:
        print(chosen.offload)
    for demand in chosen.demands:
        print(f"The model needs {demand}.")
