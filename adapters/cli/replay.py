"""`apportion replay`: plays scenarios through the fake RM and the real actors."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from apportion.adapters.cli.errors import CHECK_FAILED, printable, refuse, refusing

if TYPE_CHECKING:
    from apportion.adapters.fake_rm.scenario import Scenario


def replay(
    files: Annotated[list[Path], typer.Argument(help="Scenario files.", show_default=False)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the state after each step, one line a file.")] = False,
    timed: Annotated[bool, typer.Option("--time", help="Print the seconds that all steps but the first took.")] = False,
) -> None:
    """Play scenarios, and show where a state differs from what they expect."""
    from apportion.adapters.fake_rm.scenario import ScenarioError, read_scenario
    from apportion.core.config import ConfigError

    if as_json and timed:
        refuse("--json and --time exclude each other")
    matched = 0
    for file in files:
        with refusing(ScenarioError):
            scenario = read_scenario(file)
        try:
            if as_json or timed:
                typer.echo(json.dumps({"name": scenario.name, **(_timing if timed else _states)(scenario)}))
            else:
                matched += _compare(file, scenario)
        except ConfigError as error:
            refuse(f"{file}: in its configuration: {error}")
    if not as_json and not timed:
        typer.echo(f"{matched} of {len(files)} scenarios match")
        raise typer.Exit(0 if matched == len(files) else CHECK_FAILED)


def _states(scenario: Scenario) -> dict[str, Any]:
    from apportion.adapters.fake_rm import FakeRM
    from apportion.adapters.fake_rm.scenario import steps_of

    fake = FakeRM(scenario.config)
    return {"steps": [fake.state() for _ in steps_of(scenario, fake)]}


def _compare(file: Path, scenario: Scenario) -> bool:
    from apportion.adapters.fake_rm.scenario import differences

    for number, (step, state) in enumerate(zip(scenario.steps, _states(scenario)["steps"], strict=True), start=1):
        if step.expect is not None and (found := list(differences(step.expect, state))):
            for difference in found:
                typer.echo(printable(f"{file}: step {number}: {difference}"))
            return False
    return True


def _timing(scenario: Scenario) -> dict[str, Any]:
    """So that it times the scheduler and not its timers, a message takes a microsecond and a wait is one jump."""
    from apportion.adapters.fake_rm import FakeRM
    from apportion.adapters.fake_rm.predicates import Permissive
    from apportion.adapters.fake_rm.scenario import MAX_WAIT, messages_of
    from apportion.core.messages import Released, ReleaseType

    predicates = None if scenario.has_predicates() else Permissive()  # The mock would spend time on listing its calls.
    fake, seconds = FakeRM(scenario.config, predicates=predicates, message_time=1e-6, tick=MAX_WAIT), 0.0
    for number, step in enumerate(scenario.steps):
        messages = messages_of(step, fake)
        step.send.clear()
        started = time.perf_counter()
        fake.send(*messages)
        fake.wait(step.wait)
        seconds += time.perf_counter() - started if number else 0
    preempted = sum(reply.type is ReleaseType.PREEMPTED_BY_SCHEDULER for reply in fake.received(Released))
    return {"seconds": round(seconds, 4), "allocated": len(fake.state().get("allocated", ())), "preempted": preempted}
