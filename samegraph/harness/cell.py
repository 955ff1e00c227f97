"""One model, batch size and mode, on all the chosen backends."""

import random
from concurrent.futures import ThreadPoolExecutor

from samegraph.errors import OutOfMemory
from samegraph.harness.contender import Contender, Setting
from samegraph.harness.plan import Timing
from samegraph.harness.room import checks_at_once, fits_one_more
from samegraph.measuring.ranking import fill_phases
from samegraph.measuring.rounds import default_rounds, run_round
from samegraph.measuring.statistics import LEAST_ROUNDS_FOR_INTERVAL
from samegraph.results import Row

_NOISY_WIDTH = 0.2


def _check(members: list[Contender]) -> None:
    checks = [check for member in members if (check := member.pending_check())]
    with ThreadPoolExecutor(checks_at_once(members)) as pool:
        try:
            for running in [pool.submit(check) for check in checks]:
                running.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            for member in members:
                member.abandon()
            raise


class Cell:
    def __init__(self, setting: Setting, mode: str) -> None:
        self._setting, self._mode = setting, mode
        self._contenders = [Contender(setting, choice, mode) for choice in setting.plan.choices]
        self._shuffler = random.Random(setting.plan.target.seed)
        self._turns = 0

    def run(self) -> None:
        try:
            if timing := self._setting.plan.timing:
                self._time(timing)
            else:
                self._verify()
        finally:
            for contender in self._contenders:
                contender.close()

    def rows(self) -> list[Row]:
        """Those with something to tell, which after an interruption may not be all."""
        is_timed = self._setting.plan.timing is not None
        told = [
            contender
            for contender in self._contenders
            if contender.row.status != "ok"
            or (contender.record.rounds if is_timed else contender.is_checked)
        ]
        if is_timed:
            for contender in told:
                if contender.has_failed:
                    contender.record.rounds.clear()
            fill_phases([contender.record for contender in told])
            self._warn_of_weak_numbers([contender.row for contender in told])
        return [contender.row for contender in told]

    def _verify(self) -> None:
        waiting = list(self._contenders)
        while waiting:
            if self._setting.plan.device.kind == "cpu":
                admitted = self._admit(waiting)
            else:  # what a check takes of a card is not known beforehand
                admitted = [waiting.pop(0)]
                admitted[0].start()
            _check(admitted)
            for member in admitted:
                member.retire()

    def _time(self, timing: Timing) -> None:
        waiting, crowded_out = list(self._contenders), []
        while waiting:
            admitted = self._admit(waiting)
            had_company = [member for member in admitted if member.is_running]
            self._take_turn(admitted, timing)
            crowded_out += [
                member
                for member in admitted
                if member.row.status == OutOfMemory.status and set(had_company) - {member}
            ]
        for failed in crowded_out:
            alone = Contender(self._setting, failed.choice, self._mode)
            self._contenders[self._contenders.index(failed)] = alone
            alone.start()
            self._take_turn([alone], timing)
        if len({c.record.turn for c in self._contenders if not c.has_failed}) > 1:
            self._setting.warn(
                f"The {self._mode} workers did not fit in memory together, so they ran in turn:"
                " a drift in the machine's speed may show as a difference between them."
            )

    def _admit(self, waiting: list[Contender]) -> list[Contender]:
        admitted: list[Contender] = []
        while waiting and fits_one_more([member for member in admitted if member.is_running]):
            admitted.append(waiting.pop(0))
            admitted[-1].start()
        return admitted

    def _take_turn(self, admitted: list[Contender], timing: Timing) -> None:
        self._turns += 1
        progress, rounds = self._setting.progress, timing.rounds
        for repeat in range(timing.repeats):
            for member in admitted:
                member.record.turn, member.record.processes = self._turns, repeat + 1
                if repeat and not member.has_failed:
                    member.start()
            _check(admitted)
            for member in admitted:
                member.warm_up()
            group = [member for member in admitted if not member.has_failed]
            if not group:
                return
            rounds = rounds or default_rounds(group)
            try:
                with progress.measuring(f"Timing {rounds} rounds ({self._mode})", rounds):
                    for _ in range(rounds):
                        run_round(group, self._shuffler)
                        progress.round_done()
                for member in group:
                    member.finish()
            except KeyboardInterrupt:
                if any(member.record.rounds for member in group):
                    self._setting.warn(
                        f"The {self._mode} rounds were cut short, before the check that outputs"
                        " and weights had stayed finite."
                    )
                raise

    def _warn_of_weak_numbers(self, rows: list[Row]) -> None:
        phases = [phase for row in rows for phase in (row.phases or {}).values()]
        if any(phase.ci_ms is None for phase in phases):
            self._setting.warn(
                f"Intervals take {LEAST_ROUNDS_FOR_INTERVAL} rounds; with fewer, all is a tie."
            )
        if any(p.ci_ms and p.ci_ms[1] - p.ci_ms[0] > _NOISY_WIDTH * p.median_ms for p in phases):
            self._setting.warn(
                f"The machine is noisy: some intervals are wider than {_NOISY_WIDTH:.0%} of their"
                " median. Close other programs, or raise --rounds."
            )
